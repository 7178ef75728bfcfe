// The number type that a kernel is built for: JMMSE_BITS is 32 or 64, JMMSE_COMPLEX is 0 or 1.
#pragma once

#if JMMSE_BITS == 32
using Float = float;
using Bits = int;
constexpr int kMantissaBits = 23, kExponentBias = 127;
constexpr Float kSqrtRoundoff = 2.44140625e-4;
#else
using Float = double;
using Bits = long long;
constexpr int kMantissaBits = 52, kExponentBias = 1023;
constexpr Float kSqrtRoundoff = 1.0536712127723509e-8;
#endif

constexpr Bits kMantissaMask = (Bits(1) << kMantissaBits) - 1;
constexpr Float kRoundoff = Float(0.5) / (Bits(1) << kMantissaBits);

JMMSE_INLINE Float from_bits(Bits bits) {
  Float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}
JMMSE_INLINE Float infinity() { return from_bits(Bits(2 * kExponentBias + 1) << kMantissaBits); }
JMMSE_INLINE Float not_a_number() { return from_bits(Bits(4 * kExponentBias + 3) << (kMantissaBits - 1)); }
