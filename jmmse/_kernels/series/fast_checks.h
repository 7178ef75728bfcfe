// Whether single precision has kept the digits of the covariances. A series that fails one of these tests is not
// refused, but left to the careful path. `Factor` in workspace.h defines the terms and the peaks.
#pragma once

// A variance must be this share of its terms', so that their rounding adds as little as a leak may. The cotangent of a
// covariance is held as a matrix, not as a factor, so it has only half of the digits to lose.
JMMSE_INLINE constexpr Float leak_per_variance(const Shape& s) {
  if (pulls_back_covariances(s)) return kRoundoff / kMaxFastGradientError;
  return kRoundoff * kRoundoff * kFastMargin * kFastMargin / kMaxLeak;
}

template <class Variance>
JMMSE_INLINE void raise_peaks(Factor f, Variance variance) {
  fill(f.peak, [&](int i, int) INLINED { return larger(variance(i), f.peak(i)); });
}

// Whether the variance of a row is clearly no residue of a flat direction, or of an exact row before it.
JMMSE_INLINE Mask is_clear(Factor f, Columns h, Real variance, Mask is_flat) {
  Real terms = sum(0, h.rows, [&](int j) INLINED { return abs2(h(j)) * select(is_flat, f.flat_peak(j), f.peak(j)); });
  return is_in_fast_range(variance) & (variance >= Float(kLeastFastInnovation) * terms);
}

// Whether no flat column enters a coordinate, or has its pivot, by a residue.
JMMSE_INLINE Mask is_clearly_flat(Factor f, Columns of_flat) {
  return all_of(of_flat.rows, [&](int i) INLINED {
    f.flat_peak(i) = larger(of_flat(i), f.flat_peak(i));
    Real square = select(f.flat(i) != 0, abs2(f.L(i, i)), of_flat(i));
    return ((of_flat(i) == 0) & (f.flat(i) == 0)) |
           (is_in_fast_range(square) & (square >= Float(kLeastFastFlatPart) * f.flat_peak(i)));
  });
}

// What exact rows leave may die away, but only from a variance that is far above the underflow.
JMMSE_INLINE Mask has_room_to_die(Factor f) {
  return all_of(f.peak.rows, [&](int i) INLINED { return is_in_fast_range(f.peak(i)) | (f.peak(i) == 0); });
}

// Whether each filtered variance is far above the rounding of its `terms`. Exact rows may leave 0. What a single row
// leaves is right to a few roundings of the terms, so it may die away too.
template <class Terms>
JMMSE_INLINE Mask outweighs_rounding(const Shape& s, Gains g, Mask has_exact, Terms terms) {
  Mask holds = all_of(s.n, [&](int i) INLINED -> Mask {
    Mask is_large = larger(terms(i) * leak_per_variance(s), Float(1 / kFastRange)) < g.variances(i);
    return keeps_exact_zeros(s) ? is_large | (has_exact & (g.variances(i) == 0)) : is_large;
  });
  return holds | (has_exact & everywhere(s.m == 1 || !keeps_exact_zeros(s)));
}

// The factor keeps the rounding of its largest variances, which no row must take for a share. And the gains hand each
// coordinate the rounding of the rows' terms, beside its own. `terms` is overwritten.
JMMSE_INLINE Mask cancels_little(const Shape& s, Factor f, Rows rows, Gains g, Mask has_exact, Columns terms) {
  Real magnification = dot(g.information, f.peak);
  Mask rows_hold = magnification * leak_per_variance(s) <= 1;
  // This bound takes no pass over the rows.
  Mask clearly = outweighs_rounding(s, g, has_exact, [&](int i) INLINED { return f.terms(i) * (1 + magnification); });
  if (!any(!clearly)) return rows_hold;
  fill(terms, f.terms);
  for (int i = 0; i < s.m; ++i) {
    Real of_row = sum(0, s.n, [&](int j) INLINED { return abs2(rows.size(j, i)) * f.terms(j); });
    add(terms, [&](int j, int) INLINED { return abs2(g.gain(j, i)) * of_row; });
  }
  return rows_hold & (clearly | outweighs_rounding(s, g, has_exact, terms));
}
