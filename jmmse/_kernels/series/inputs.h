// A block of the model, loaded, checked, and in the form that the recursion takes. See inputs.py.
#pragma once

// Takes a number for each row, and the size of the terms in it, to those of the decorrelated rows.
template <class Value, class Size>
JMMSE_INLINE void decorrelate(Noise noise, Value value, Size size) {
  int m = noise.sd.rows;
  for (int k = m - 2; k >= 0; --k) {
    Real given = value(k), given_size = size(k);
    for (int i = k + 1; i < m; ++i) {
      add_product(value(i), noise.whitener(i, k), given);
      add_product(size(i), magnitude(noise.whitener(i, k)), given_size);
    }
  }
}

class Inputs : Shaped {
 public:
  JMMSE_INLINE Inputs(Workspace& w, Group& group) : Shaped(w), w_(w), group_(group) {}

  // The first predicted covariance.
  JMMSE_INLINE void load_prior(int steps) {
    Arena arena(w_.staging);
    Timeline given(s_, arena, kPrior);
    group_.load(kPrior, given.steps.data);
    Factor& f = w_.factor;
    group_.load(kFlat, f.flat.data);
    // The finite columns are zero in the rows of the flat ones, so their factor leaves room for those.
    Columns columns = given.at(0, s_.prior_cols, s_.n);
    auto flag = [&](int j) INLINED { return j < s_.n ? f.flat(j) : Real(0); };
    fill(f.L, [&](int i, int j) INLINED { return j <= i && j < columns.rows ? keep(flag(j) != 0, columns(j, i)) : 0; });
    fill(columns, [&](int j, int i) INLINED { return columns(j, i) * keep(flag(j) == 0, Real(1)); });  // NaN stays
    factor(columns, s_.prior_form == kDense, kInvalidPrior, w_.prior);
    add(f.L, w_.prior.factor);
    clear(f.unresolved), clear(f.ignored);
    fill(f.lasting, [](int, int) INLINED { return Real(1); });
    if (!kCareful) split_variances(f.L, f.flat, f.terms, f.flat_peak), fill(f.peak, f.terms);
    f.has_exact = 0;
    w_.totals = ModelTotals();
    w_.totals.flat_left = sum(0, s_.n, [&](int j) INLINED { return keep(f.flat(j) != 0, Real(1)); });
    if (!kCareful) w_.totals.retry = w_.prior.fault + Real(steps > kMaxFastSteps);
  }

  // What is constant is prepared only with the `first` block.
  JMMSE_INLINE void load(Block block, bool first) {
    auto count = [&](bool varies) INLINED { return varies ? block.count : int(first); };
    Arena arena(w_.staging);
    auto loaded = [&](Slot slot, int needed) INLINED {
      Timeline line(s_, arena, slot);
      if (needed && s_.has(slot)) group_.load(slot, line.steps.data, block);
      return line;
    };
    int n = s_.n, m = s_.m, noise_cols = s_.has_dense_noise() ? m : 1;
    int noises = count(noise_varies(s_)), rows = count(rows_vary(s_));
    int transitions = count(s_.varies(kTransition)), processes = count(s_.varies(kProcess));
    Timeline R = loaded(kNoise, noises), mask = loaded(kMask, noises), H = loaded(kH, rows);
    Timeline A = loaded(kTransition, transitions), Q = loaded(kProcess, processes), added = loaded(kAdded, processes);
    for (int t = 0; t < noises; ++t) prepare(R.at(t, m, noise_cols), mask.at(t, m), w_.noises[t]);
    for (int t = 0; t < rows; ++t) prepare(H.at(t, n, m), w_.noises[t], w_.rows[t]);
    for (int t = 0; t < transitions; ++t) prepare(A.at(t, n, n), w_.transitions[t]);
    for (int t = 0; t < processes; ++t) prepare(Q.at(t, s_.process_cols, n), w_.processes[t]);
    for (int t = 0; t < processes; ++t) fill(w_.processes[t].added, added.at(t, n));
  }

 private:
  JMMSE_INLINE void prepare(Columns R, Columns mask, Noise noise) {
    Mask valid = everywhere(true), fits = valid, is_normal = valid, has_exact = everywhere(false);
    for (int i = 0; i < s_.m; ++i) {
      Real given = R(i, s_.has_dense_noise() ? i : 0);
      Mask observed = s_.has(kMask) ? (given != infinity()) & (mask(i) != 0) : given != infinity();
      Real variance = select(observed, given, 1);
      noise.observed(i) = keep(observed, Real(1));
      noise.sd(i) = square_root(variance);
      has_exact = has_exact | ((s_.varies(kNoise) ? variance : given) == 0);
      if (!kCareful) valid = valid & (is_in_fast_range(variance) | (variance == 0));
      if (!kCareful) continue;
      valid = valid & (variance >= 0);
      fits = fits & w_.limits.fits(variance);
      is_normal = is_normal & ((variance == 0) | (variance > w_.limits.smallest));
    }
    if (s_.has_dense_noise()) valid = valid & regress_noises(R, noise);
    if (!takes_exact_rows(s_)) valid = valid & !has_exact;
    Real fault = 0;
    require(fault, valid, kInvalidNoise);
    require(fault, fits, kOverflow);
    require(fault, is_normal, kUnderflow);
    noise.fault = fault;
    noise.has_exact = keep(has_exact, Real(1));
  }

  // R = slopes diag(sd²) slopesᵀ, over the rows that are observed. The whitener is the inverse of the slopes, and only
  // its strict lower triangle counts.
  JMMSE_OUTLINE Mask regress_noises(Columns R, Noise noise) {
    Mask valid = everywhere(true);
    auto slopes = [&](int i, int j) INLINED -> Real& { return noise.whitener(j, i); };  // in the other triangle
    Columns pivots = w_.of_rows.column(0), covariances = w_.of_rows.column(1);
    // Without headroom, the arithmetic's errors in a small pivot are as large as those of rounding.
    Float least_pivot = kCareful ? kRankRoundings * (4 + s_.m) * w_.limits.u : 1 / kMaxInflation;
    for (int i = 0; i < s_.m; ++i) {
      for (int j = 0; j < i; ++j) {
        Mask both = noise.observed(i) * noise.observed(j) != 0;
        Real lower = keep(both, R(i, j)), upper = keep(both, R(j, i));
        valid = valid & (magnitude(lower - upper) <= kMaxAsymmetry * noise.sd(i) * noise.sd(j));
        valid = valid & ((noise.sd(i) * noise.sd(j) != 0) | (lower == 0));
        covariances(j) = (lower + upper) * Float(0.5) - sum(0, j, [&](int k) { return covariances(k) * slopes(j, k); });
        slopes(i, j) = ratio_or_zero(covariances(j), pivots(j));
      }
      Real variance = select(noise.observed(i) != 0, R(i, i), 1);
      pivots(i) = variance - sum(0, i, [&](int k) { return covariances(k) * slopes(i, k); });
      valid = valid & (pivots(i) >= least_pivot * variance);
    }
    for (int j = 0; j < s_.m; ++j) {
      noise.sd(j) = square_root(pivots(j));
      Columns column = noise.whitener.column(j);
      for (int i = j + 1; i < s_.m; ++i)
        column(i) = -(slopes(i, j) + sum(j + 1, i, [&](int k) { return slopes(i, k) * column(k); }));
    }
    return valid;
  }

  JMMSE_INLINE void prepare(Columns H, Noise noise, Rows rows) {
    Real total = 0;
    // What a mask hides may be NaN. So is that reading then, but it must spoil no gradient.
    fill(rows.given,
         [&](int j, int i) INLINED { return s_.is_reverse() ? keep(is_finite(H(j, i)), H(j, i)) : H(j, i); });
    for (int i = 0; i < s_.m; ++i) {
      Mask observed = noise.observed(i) != 0;
      for (int j = 0; j < s_.n; ++j) {
        Real h = keep(observed, H(j, i));
        rows.h(j, i) = h, rows.size(j, i) = magnitude(h);
        if (kCareful) rows.rounded(j, i) = keep(magnitude(h) != 1, magnitude(h));
        if (kCareful) total = total + magnitude(h) * Float(1.0 / (s_.m * s_.n));  // which cannot overflow
      }
    }
    fill(rows.correlated, rows.h);
    for (int j = 0; s_.has_dense_noise() && j < s_.n; ++j) {
      decorrelate(noise, [&](int i) -> Real& { return rows.h(j, i); }, [&](int i) -> Real& { return rows.size(j, i); });
    }
    rows.fault = noise.fault;
    if (kCareful) require(rows.fault, is_finite(total), kInvalidH);
  }

  JMMSE_INLINE void prepare(Columns given, Transition transition) {
    Mask finite = everywhere(true), whole = finite;
    fill(transition.A, transposed(given));
    fill(transition.rounding, [&](int i, int j) INLINED {
      Real size = magnitude(transition.A(i, j));
      finite = finite & is_finite(size), whole = whole & is_whole(size);
      return size * select(is_whole(size), Real(kRoundoff), Real(kRoundoff + w_.limits.u));
    });
    transition.is_rounded = keep(!whole, Real(1));
    transition.nonzeros.find(transition.A);
    transition.fault = keep(!finite, Real(kInvalidTransition));
  }

  // Adding 2^mantissa_bits rounds to a whole number.
  JMMSE_INLINE static Mask is_whole(Real size) {
    constexpr Float kMagic = Bits(1) << kMantissaBits;
    return (size >= kMagic) | ((size + kMagic) - kMagic == size);
  }

  JMMSE_INLINE void prepare(Columns given, Spread process) {
    if (s_.has_factored_process()) return factor(given, s_.process_form == kDense, kInvalidProcessNoise, process);
    clear(process.factor);
    clear(process.unresolved);
    for (int i = 0; i < s_.n; ++i) process.factor(i, i) = square_root(process.variances(i) = given(0, i));
    check(process, all_of(s_.n, [&](int i) INLINED { return is_finite(process.factor(i, i)); }), kInvalidProcessNoise);
  }

  JMMSE_OUTLINE void factor(Columns given, bool was_dense, Status invalid, Spread spread) {
    Arena arena(w_.scratch);
    Columns F = arena.take_columns(s_.n, given.rows), flags = arena.take_columns(given.rows);
    Mask finite = everywhere(true);
    fill(F, [&](int i, int j) INLINED { return finite = finite & is_finite(given(j, i)), given(j, i); });
    lower_factor(F, spread.factor, Turns(arena, given.rows), flags, w_.limits.zero);
    square_rows(spread.factor, spread.variances);
    was_dense ? find_unresolved(spread, F.column(0)) : clear(spread.unresolved);
    check(spread, finite, invalid);
  }

  // See `_unresolved` in inputs.py.
  JMMSE_INLINE void find_unresolved(Spread spread, Columns whitened) {
    Mask has_digits = everywhere(true);
    for (int i = 0; i < s_.n; ++i) {
      Real explained = sum(0, i, [&](int j) INLINED { return spread.factor(i, j) * whitened(j); });
      Real rounding = square_root(kRankRoundings * w_.limits.u * spread.variances(i));
      spread.unresolved(i) = select(explained > 0, -rounding, rounding);
      Real left = spread.unresolved(i) - explained;
      whitened(i) = ratio_or_zero(left, spread.factor(i, i));
      has_digits = has_digits & (abs2(left) <= kMaxSdChange * abs2(spread.factor(i, i)));
    }
    fill(spread.unresolved, [&](int i, int) INLINED { return keep(!has_digits, spread.unresolved(i)); });
    spread.is_doubtful = keep(everywhere(s_.given_single) & !has_digits & !has_one_shock_each(spread), Real(1));
  }

  JMMSE_INLINE Mask has_one_shock_each(Spread spread) {
    return all_of(s_.n, [&](int i) INLINED {
      Real largest = 0;
      for (int j = 0; j <= i; ++j) largest = larger(abs2(spread.factor(i, j)), largest);
      return largest >= (1 - kFewRoundings * w_.limits.u) * spread.variances(i);
    });
  }

  JMMSE_INLINE void check(Spread spread, Mask valid, Status invalid) {
    spread.fault = keep(!valid, Real(invalid));
    require(spread.fault, all_of(s_.n, [&](int i) INLINED { return w_.limits.fits(spread.variances(i)); }), kOverflow);
  }

  Workspace& w_;
  Group& group_;
};
