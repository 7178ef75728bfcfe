// One problem in each lane of a SIMD register, through the compiler's vector extensions.
#pragma once

typedef Float Vector __attribute__((vector_size(JMMSE_LANES * sizeof(Float))));
typedef Bits BitVector __attribute__((vector_size(sizeof(Vector))));

struct Mask {
  BitVector v;
};

struct Real {
  Vector v;
  Real() = default;
  JMMSE_INLINE Real(Float value) : v(value - Vector{}) {}
  JMMSE_INLINE explicit Real(Vector lanes) : v(lanes) {}
};

JMMSE_INLINE Real operator+(Real a, Real b) { return Real(a.v + b.v); }
JMMSE_INLINE Real operator-(Real a, Real b) { return Real(a.v - b.v); }
JMMSE_INLINE Real operator*(Real a, Real b) { return Real(a.v * b.v); }
JMMSE_INLINE Real operator/(Real a, Real b) { return Real(a.v / b.v); }
JMMSE_INLINE Real operator-(Real a) { return Real(-a.v); }
JMMSE_INLINE Mask operator<(Real a, Real b) { return {BitVector(a.v < b.v)}; }
JMMSE_INLINE Mask operator>(Real a, Real b) { return {BitVector(a.v > b.v)}; }
JMMSE_INLINE Mask operator<=(Real a, Real b) { return {BitVector(a.v <= b.v)}; }
JMMSE_INLINE Mask operator>=(Real a, Real b) { return {BitVector(a.v >= b.v)}; }
JMMSE_INLINE Mask operator==(Real a, Real b) { return {BitVector(a.v == b.v)}; }
JMMSE_INLINE Mask operator!=(Real a, Real b) { return {BitVector(a.v != b.v)}; }
JMMSE_INLINE Mask operator&(Mask a, Mask b) { return {a.v & b.v}; }
JMMSE_INLINE Mask operator|(Mask a, Mask b) { return {a.v | b.v}; }
JMMSE_INLINE Mask operator!(Mask a) { return {~a.v}; }

JMMSE_INLINE Real select(Mask where, Real a, Real b) { return Real(where.v ? a.v : b.v); }
JMMSE_INLINE Mask everywhere(bool value) { return {BitVector{} - Bits(value)}; }
JMMSE_INLINE Real magnitude(Real a) { return Real(Vector(BitVector(a.v) & ~BitVector(-Vector{}))); }

JMMSE_INLINE Real square_root(Real a) {
  Vector root;
  for (int lane = 0; lane < JMMSE_LANES; ++lane) {
    root[lane] = sizeof(Float) == 4 ? __builtin_sqrtf(a.v[lane]) : __builtin_sqrt(a.v[lane]);
  }
  return Real(root);
}

// Leaves a positive `a` in [1, 2), and returns the power of two that it took out.
JMMSE_INLINE Real take_exponent(Real& a) {
  // Written into the low bits of 2^mantissa_bits, an integer reads as a float with no conversion.
  constexpr Float kMagic = Bits(1) << kMantissaBits;
  BitVector bits = BitVector(a.v), exponent = bits >> kMantissaBits | BitVector(Real(kMagic).v);
  a.v = Vector((bits & kMantissaMask) | BitVector(Real(1).v));
  return Real(Vector(exponent) - (kMagic + kExponentBias));
}

JMMSE_INLINE bool in_lane(Mask where, int lane) { return where.v[lane]; }

JMMSE_INLINE bool any(Mask where) {
  // One instruction, which GCC does not find in the loop.
#if defined(__AVX512F__) && JMMSE_LANES * JMMSE_BITS == 512
  typedef int Words __attribute__((vector_size(64)));
  return __builtin_ia32_cvtd2mask512(Words(where.v));
#elif defined(__AVX2__) && JMMSE_LANES * JMMSE_BITS == 256
  typedef float Floats __attribute__((vector_size(32)));
  return __builtin_ia32_movmskps256(Floats(where.v));
#else
  Bits bits = 0;
  for (int lane = 0; lane < JMMSE_LANES; ++lane) bits |= where.v[lane];
  return bits;
#endif
}
