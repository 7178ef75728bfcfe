// The number type that a kernel is built for: JMMSE_BITS is 32 or 64, JMMSE_COMPLEX is 0 or 1.
#pragma once

#if JMMSE_BITS == 32
using Float = float;
using Bits = int;
constexpr int kMantissaBits = 23, kExponentBias = 127;
#else
using Float = double;
using Bits = long long;
constexpr int kMantissaBits = 52, kExponentBias = 1023;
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

// The type in which the caller gave the numbers. It may be narrower than Float, and never wider.
struct Given {
  Float roundoff, sqrt_roundoff, smallest, largest;
  Float exact_share;  // the cube root of the roundoff: see rounding.py

  JMMSE_INLINE explicit Given(const Shape& shape) {
    bool single = JMMSE_BITS == 32 || shape.given_single;
    roundoff = single ? Float(0x1p-24) : kRoundoff;
    sqrt_roundoff = single ? 0x1p-12 : 1.0536712127723509e-8;
    exact_share = single ? 0x1p-8 : 4.806217383937354e-6;
    smallest = single ? Float(0x1p-126) : from_bits(Bits(1) << kMantissaBits);
    largest = single ? Float(0x1.fffffep127) : from_bits((Bits(2 * kExponentBias) << kMantissaBits) | kMantissaMask);
  }

  // How many times finer the arithmetic is.
  JMMSE_INLINE Float headroom() const { return roundoff / kRoundoff; }
};

// A variance as it is stored in single precision. A processor may read a subnormal one as 0, which would make its
// row exact, so that becomes the smallest normal number.
struct StoredVariance {
  int bits;

  JMMSE_INLINE explicit operator Float() const {
    int normal = bits > 0 && bits < 1 << 23 ? 1 << 23 : bits;
    float value;
    memcpy(&value, &normal, sizeof value);
    return value;
  }
};
