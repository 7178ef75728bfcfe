// Real or complex numbers, one in each lane. Lanes never branch apart: they select.
#pragma once

JMMSE_INLINE Real conj(Real a) { return a; }
JMMSE_INLINE Real real(Real a) { return a; }
JMMSE_INLINE Real abs2(Real a) { return a * a; }
JMMSE_INLINE Real reciprocal(Real a) { return 1 / a; }
JMMSE_INLINE Real inverse_square_root(Real a) { return 1 / square_root(a); }
JMMSE_INLINE Real larger(Real a, Real b) { return select(a > b, a, b); }
JMMSE_INLINE Real lesser(Real a, Real b) { return select(a < b, a, b); }
JMMSE_INLINE Real keep(Mask where, Real a) { return select(where, a, 0); }
JMMSE_INLINE Real ratio_or_zero(Real a, Real b) { return keep(b > 0, a / b); }
JMMSE_INLINE void add_product(Real& sum, Real a, Real b) { sum = sum + a * b; }

#if JMMSE_COMPLEX
struct Scalar {
  Real re, im;
  Scalar() = default;
  JMMSE_INLINE explicit Scalar(Real re, Real im = 0) : re(re), im(im) {}
};

JMMSE_INLINE Scalar operator+(Scalar a, Scalar b) { return Scalar(a.re + b.re, a.im + b.im); }
JMMSE_INLINE Scalar operator-(Scalar a, Scalar b) { return Scalar(a.re - b.re, a.im - b.im); }
JMMSE_INLINE Scalar operator*(Scalar a, Real b) { return Scalar(a.re * b, a.im * b); }
JMMSE_INLINE Scalar operator*(Scalar a, Scalar b) {
  return Scalar(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re);
}
JMMSE_INLINE Scalar conj(Scalar a) { return Scalar(a.re, -a.im); }
JMMSE_INLINE Real real(Scalar a) { return a.re; }
JMMSE_INLINE Real abs2(Scalar a) { return a.re * a.re + a.im * a.im; }
// Within a factor of √2 of the modulus, which is enough to compare sizes, and cannot overflow.
JMMSE_INLINE Real magnitude(Scalar a) { return magnitude(a.re) + magnitude(a.im); }
JMMSE_INLINE Scalar select(Mask where, Scalar a, Scalar b) {
  return Scalar(select(where, a.re, b.re), select(where, a.im, b.im));
}
JMMSE_INLINE Scalar keep(Mask where, Scalar a) { return select(where, a, Scalar(0)); }
JMMSE_INLINE Real modulus(Scalar a) { return magnitude(a) * square_root(abs2(a * (1 / magnitude(a)))); }
JMMSE_INLINE Scalar reciprocal(Scalar a) { return conj(a) * (1 / modulus(a)) * (1 / modulus(a)); }
JMMSE_INLINE Scalar divide(Scalar a, Scalar b) { return a * reciprocal(b); }
JMMSE_INLINE void add_product(Scalar& sum, Scalar a, Real b) { sum = sum + a * b; }
JMMSE_INLINE void add_product(Scalar& sum, Scalar a, Scalar b) {
  sum = Scalar(sum.re + a.re * b.re - a.im * b.im, sum.im + a.re * b.im + a.im * b.re);
}

constexpr Float kDensityPower = 1, kLogPiOverPower = 1.1447298858494002;
#else
using Scalar = Real;

JMMSE_INLINE Real modulus(Real a) { return magnitude(a); }
JMMSE_INLINE Real divide(Real a, Real b) { return a / b; }

constexpr Float kDensityPower = 0.5, kLogPiOverPower = 1.8378770664093453;
#endif

template <class T>
JMMSE_INLINE Mask is_finite(T a) {
  return magnitude(a) < infinity();
}

// log N of `count` values, from the squared whitened residual and half the log determinant.
JMMSE_INLINE Real log_density(Real misfit, Real log_sd, Real count) {
  return -kDensityPower * (misfit + 2 * log_sd + count * kLogPiOverPower);
}

// The logarithm of a product of positive numbers, at the price of one logarithm.
class LogProduct {
 public:
  JMMSE_INLINE void multiply(Real factor) {
    mantissa_ = mantissa_ * factor;
    exponent_ = exponent_ + take_exponent(mantissa_);
  }

  // log x = 2 atanh((x - 1) / (x + 1)), whose series is short for x within √2 of 1.
  JMMSE_INLINE Real log() const {
    Mask high = mantissa_ > Float(1.4142135623730951);
    Real x = select(high, mantissa_ * Float(0.5), mantissa_), s = (x - 1) / (x + 1), series = 0;
    for (int power = JMMSE_BITS == 32 ? 9 : 21; power > 0; power -= 2) series = series * (s * s) + Float(2) / power;
    return series * s + (exponent_ + keep(high, Real(1))) * Float(0.6931471805599453);
  }

 private:
  Real mantissa_ = 1, exponent_ = 0;
};
