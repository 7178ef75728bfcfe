// The lane type of a CUDA thread, and of a CPU thread that has too few problems to fill a vector.
#pragma once

using Real = Float;
using Mask = bool;

JMMSE_INLINE Real select(Mask where, Real a, Real b) { return where ? a : b; }
JMMSE_INLINE Mask everywhere(bool value) { return value; }

#ifdef __CUDACC__
JMMSE_INLINE Real square_root(Real a) { return sqrt(a); }
JMMSE_INLINE Real magnitude(Real a) { return fabs(a); }
#else
JMMSE_INLINE Real square_root(Real a) { return sizeof(Real) == 4 ? __builtin_sqrtf(a) : __builtin_sqrt(a); }
JMMSE_INLINE Real magnitude(Real a) { return sizeof(Real) == 4 ? __builtin_fabsf(a) : __builtin_fabs(a); }
#endif

// Leaves a positive `a` in [1, 2), and returns the power of two that it took out.
JMMSE_INLINE Real take_exponent(Real& a) {
  Bits bits;
  memcpy(&bits, &a, sizeof bits);
  Real exponent = int(bits >> kMantissaBits) - kExponentBias;
  bits = (bits & kMantissaMask) | Bits(kExponentBias) << kMantissaBits;
  memcpy(&a, &bits, sizeof bits);
  return exponent;
}
