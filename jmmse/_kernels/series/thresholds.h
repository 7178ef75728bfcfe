// The thresholds of _series/plain/thresholds.py, which gives their reasons and has a test compare them, and those of
// the fast path.
#pragma once

constexpr Float kProbeMargin = 0.3;
constexpr Float kMaxProbe = 0.15;
constexpr Float kVague = 1e10;
constexpr Float kUnderflowMargin = 1e9;
constexpr Float kMaxLeak = 0.01;
constexpr Float kProbeOfUnresolved = 0.4;
constexpr Float kNegligibleRoundings = 0.0625;
constexpr Float kOffsetInH = 8;
constexpr Float kFlatRoundings = 32;
constexpr Float kFewRoundings = 16;
constexpr Float kResidueRoundings = 1024;

// The careful path is the kernel in double precision. In single precision it is the fast path, which leaves to the
// careful one every series that is beyond its error bounds.
constexpr bool kCareful = JMMSE_BITS == 64;

// The fast path's variances lie within this factor of 1, so that no product of two leaves the range.
constexpr double kFastRange = 1e16;
// Single precision cannot tell a small share from the residue of a zero. Beside a flat direction or an exact row, a
// variance must be this share of the largest that its terms have been. A coordinate's flat part may be the second.
constexpr double kLeastFastInnovation = 1e-6, kLeastFastFlatPart = 1e-8;
// Single precision has no digits to spare, so it takes less for a residue, and may leave one.
constexpr double kFastResidueRoundings = 4;
// Without process noise the factor's errors add up, to about 1e-4 after this many steps.
constexpr int kMaxFastSteps = 1 << 15;
// A term of the gradient may lose this share of itself to cancellation.
constexpr double kMaxFastGradientError = 1e-3;

// What follows from the two precisions: that of the arithmetic, and that of the caller's numbers.
struct Limits {
  Float u, u_two_thirds, sqrt_u, u_third, smallest, largest;
  Float zero, faint;  // see zero_tolerance and faint_tolerance in inputs.py
  Float residue;      // see tolerance_where in covariances.py

  JMMSE_INLINE explicit Limits(const Shape& shape) {
    bool single = !kCareful || shape.given_single;
    u = single ? Float(0x1p-24) : kRoundoff;
    u_two_thirds = single ? 0x1p-16 : kDoubleTwoThirds;
    sqrt_u = single ? 0x1p-12 : 1.0536712127723509e-8;
    u_third = single ? 0x1p-8 : 4.806217383937354e-6;
    smallest = single ? 0x1p-126 : 0x1p-1022;
    largest = single ? 0x1.fffffep126 : 0x1.fffffffffffffp1022;  // half of the type's
    faint = kFlatRoundings * u + kDoubleTwoThirds;
    zero = kCareful ? kRankRoundings * u + kDoubleTwoThirds : kFewRoundings * u;
    residue = (kCareful ? kResidueRoundings : kFastResidueRoundings) * kRoundoff;
  }

  // False for NaN.
  JMMSE_INLINE Mask fits(Real a) const { return magnitude(a) < largest; }

 private:
  static constexpr double kDoubleTwoThirds = 2.3099709156724356e-11;
};

// The share of its terms under which a sum is zero, in a column of either kind.
struct Tolerance {
  Real finite = 0;
  Float flat = 0;

  JMMSE_INLINE Real of(Mask is_flat) const { return select(is_flat, Real(flat), finite); }
  JMMSE_INLINE Tolerance loosened(Mask is_exact) const { return {of(is_exact), flat}; }  // see rotation.py
};

JMMSE_INLINE Mask is_in_fast_range(Real variance) {
  return (variance > Float(1 / kFastRange)) & (variance < Float(kFastRange));
}

// The first fault that was found, as a status. The fast path needs only to know that there is one.
JMMSE_INLINE void note(Real& fault, Mask where, Real status) {
  fault = select(kCareful ? where & (fault == 0) : where, status, fault);
}
JMMSE_INLINE void require(Real& fault, Mask holds, Status otherwise) { note(fault, !holds, Float(otherwise)); }
JMMSE_INLINE void note(Real& fault, Real later) { fault = select(fault == 0, later, fault); }
