// The one question behind a refusal: how far could rounding the inputs move the answer? See rounding.py.
#pragma once

// Keeps the first fault that is found.
JMMSE_INLINE void require(Real& status, Mask holds, Real otherwise) {
  status = select((status == 0) & !holds, otherwise, status);
}

// How the posterior responds to the observations as they were given, before any whitening.
struct Response {
  Matrix<Scalar> H, y;  // 0 where y is not observed
  Matrix<Scalar> gain;  // Kᴴ, m x n
  Matrix<Scalar> multiplier;
  Matrix<Real> precision;  // the diagonal of S⁻¹
  Matrix<Real> sd;         // the posterior's
};

class Rounding {
 public:
  JMMSE_INLINE Rounding(const Exchange& x, const Response& r, Arena& arena)
      : n(x.n), m(x.m), x(x), r(r), prior(x.prior), u(x.in.given.roundoff), form(x.in.shape.prior_form) {
    prior_gain = arena.take(form == kDiagonal ? 0 : n, n);
    factor_reach = arena.take<Real>(has_factor() ? n : 0, x.in.shape.prior_cols);
    factor_gain = arena.take<Real>(factor_reach.rows, factor_reach.cols);
    factor_pull = arena.take<Real>(has_factor() ? x.in.shape.prior_cols : 0);
    column_pull = arena.take<Real>(factor_pull.rows);
    prior_multiplier = arena.take<Real>(form == kDiagonal ? 0 : n);
    is_rounded = arena.take<Real>(prior_multiplier.rows);
    row_spread = arena.take<Real>(m);
    row_prior_spread = arena.take<Real>(m);
    terms = arena.take<Real>(m);
    noise_reach = arena.take<Real>(n);
    noise_share = arena.take<Real>(n);
    prior_reach = arena.take<Real>(n);
    dropped_misfit = arena.take(form == kDense ? n : 0);
    variance_change = arena.take<Real>(n);
  }

  // The status that rounding gives the model.
  JMMSE_OUTLINE Real of_model() {
    // A row's terms vary by this much across the posterior, and rounding changes it by u times that.
    each(0, m, [&](int i) INLINED {
      row_spread(i) = sum(0, n, [&](int j) INLINED { return magnitude(r.H(i, j)) * r.sd(j); });
      row_prior_spread(i) = prior.size_of(r.H, i);
    });
    each(0, n, [&](int j) INLINED {
      noise_share(j) = long_sum(m, [&](int i) INLINED { return abs2(K(j, i) * noise_sd(i)); });
    });
    has_exact = !team_all(m, [&](int i) INLINED { return !is_exact(i); });
    may_have_exact = any(has_exact);
    Real leak = team_sum(m, [&](int i) INLINED { return r.precision(i) * abs2(row_spread(i) * u); });
    Mask rows_hold = team_all(n, [&](int j) INLINED {
      return through_rows(j, row_spread) <= allowance(j, kMaxSdChange, exact_scale(j, row_spread), 0);
    });

    find_variance_change();
    Mask covariances_hold = team_all(
        n, [&](int j) INLINED { return is_known(j) | (variance_change(j) <= 2 * kMaxSdChange * abs2(r.sd(j))); });
    if (form == kDense) covariances_hold = covariances_hold & known_coordinates_hold();
    // A variance that merely dies away may pass below the type's range, but not one that noise sets.
    Mask in_range = team_all(
        n, [&](int j) INLINED { return is_known(j) | (abs2(r.sd(j)) >= x.in.given.smallest) | !is_set_by_noise(j); });
    Real status = kOk;
    require(status, rows_hold & (leak <= 2 * kMaxSdChange), kIllConditioned);
    require(status, covariances_hold, kImpreciseCovariance);
    require(status, in_range, kUnderflow);
    return status;
  }

  // The status that rounding gives the data. Also sets the two errors.
  JMMSE_OUTLINE Real of_data() {
    each(0, m, [&](int i) INLINED {
      terms(i) =
          magnitude(r.y(i)) + sum(0, n, [&](int j) INLINED { return magnitude(r.H(i, j)) * magnitude(x.mean(j)); });
    });
    auto pull = [&](int i) INLINED { return magnitude(r.multiplier(i)); };
    Real tilted_pull = team_sum(m, [&](int i) INLINED { return pull(i) * row_spread(i); });
    chi2_error =
        team_sum(m, [&](int i) INLINED { return 2 * u * pull(i) * terms(i) + r.precision(i) * abs2(u * terms(i)); });
    Real noise_pull = x.in.has_dense_noise() ? team_sum(m, [&](int i) INLINED { return pull(i) * noise_sd(i); }) : 0;
    if (form != kDiagonal) find_prior_pulls();
    Real prior_pull =
        team_sum(form == kDense ? n : 0, [&](int j) INLINED { return prior.spread(j) * prior_multiplier(j); });
    chi2_error = chi2_error + u * (abs2(noise_pull) + abs2(prior_pull)) +
                 (form == kDense ? find_dropped_misfit() : Real(0)) +
                 2 * u * team_sum(factor_pull.rows, [&](int c) INLINED { return column_pull(c) * factor_pull(c); });
    evidence_error = chi2_error + log_det_error;

    Mask rows_hold = everywhere(true), all_holds = everywhere(true), y_dominates = everywhere(true);
    each(0, n, [&](int j) INLINED {
      Real through_terms = through_rows(j, terms);
      Real rows = through_terms + u * r.sd(j) * tilted_pull;  // the second is C δHᴴλ
      Scalar dropped_shift =
          sum(0, dropped_misfit.rows, [&](int i) INLINED { return conj(x.gain(m + i, j)) * dropped_misfit(i); });
      Real through_columns = sum(0, column_pull.rows, [&](int c) INLINED {
        return factor_reach(j, c) * factor_pull(c) + factor_gain(j, c) * column_pull(c);
      });
      Real covariances =
          u * (noise_reach(j) * noise_pull + prior_reach(j) * prior_pull + through_columns) + magnitude(dropped_shift);
      Real scale = exact_scale(j, [&](int i) INLINED { return terms(i) + row_spread(i); });

      Real allowed = allowance(j, kMaxMeanShift, scale, magnitude(x.mean(j)));
      Mask holds = rows <= allowed;
      rows_hold = rows_hold & holds;
      all_holds = all_holds & (rows + covariances <= allowed) &
                  ((!is_known(j)) | (variance_change(j) <= x.in.given.sqrt_roundoff * abs2(scale)));
      // Where y is the sum of terms of its own size, those round as it does. Larger terms are an offset in H.
      Real through_y = u * long_sum(m, [&](int i) INLINED { return K(j, i) * magnitude(r.y(i)); });
      y_dominates = y_dominates & (holds | ((!is_known(j)) & (through_terms <= 8 * through_y)));
    });
    Real status = kOk;
    require(status, throughout_team(rows_hold),
            select(throughout_team(y_dominates), Real(kImpreciseY), Real(kIllConditioned)));
    require(status, throughout_team(all_holds), kImpreciseCovariance);
    return status;
  }

  Real chi2_error, evidence_error;  // the second is that of -log evidence / κ

 private:
  JMMSE_INLINE bool has_factor() const { return x.in.shape.has_factor_prior(); }
  JMMSE_INLINE Real K(int j, int i) const { return magnitude(r.gain(i, j)); }
  JMMSE_INLINE Mask is_exact(int i) const { return x.sd(i) == 0; }
  JMMSE_INLINE Mask is_known(int j) const { return r.sd(j) == 0; }
  JMMSE_INLINE Mask is_set_by_noise(int j) const { return noise_share(j) > kMaxSdChange * abs2(r.sd(j)); }
  JMMSE_INLINE Real noise_sd(int i) const {
    return x.in.has_dense_noise() ? x.in.dense.sd(i) : keep(x.in.is_observed(i), x.sd(i));
  }

  // A coordinate may be known only up to a dense prior's rounding. The gain must not amplify that, as it does in
  // extrapolating a smooth kernel, and no noisy row must see it.
  JMMSE_INLINE Mask known_coordinates_hold() const {
    auto unresolved = [&](int j) INLINED { return keep(is_known(j), variance_change(j)); };
    Real leak = team_sum(m, [&](int i) INLINED {
      Real seen = sum(0, n, [&](int j) INLINED { return magnitude(r.H(i, j)) * square_root(unresolved(j)); });
      return keep(!is_exact(i), r.precision(i) * abs2(seen));
    });
    return (leak <= 2 * kMaxSdChange) &
           team_all(n, [&](int j) INLINED { return unresolved(j) <= kMaxInflation * u * abs2(prior.spread(j)); });
  }

  // Whether a number that is not negative needs no more than half of the given digits.
  JMMSE_INLINE Mask is_short(Real a) const {
    Float shifter = x.in.given.sqrt_roundoff / kRoundoff;  // adding it rounds the other digits away
    take_exponent(a);
    return (a + shifter) - shifter == a;
  }

  // Sets `is_rounded` for the rows of Z: all but the exact null rows of a dense prior. See `_rounded_rows` in
  // careful.py.
  JMMSE_INLINE void find_rounded_rows() {
    each(0, n, [&](int i) INLINED {
      Mask is_singular = everywhere(form == kDense) & (prior.sd(i) == 0) & (prior.unresolved_sd(i) == 0);
      is_rounded(i) = keep(!(is_singular & (has_exact | is_short(real(x.in.prior(i, i))))), Real(1));
    });
  }

  JMMSE_INLINE Scalar rounded_Z(int i, int j) const { return prior.Z(i, j) * is_rounded(i); }

  // How far coordinate j moves from rounding terms of these sizes in each row.
  JMMSE_INLINE Real through_rows(int j, Matrix<Real> sizes) const {
    return long_sum(m, [&](int i) INLINED { return K(j, i) * sizes(i) * u; });
  }

  // How far coordinate j may move: by `share` of its standard deviation, unless exact rows leave it none.
  JMMSE_INLINE Real allowance(int j, Float share, Real scale, Real size) const {
    Float exact_share = x.in.given.exact_share;
    Real least = kAgreementRoundings * u * size;
    if (has_factor()) least = larger(least, lesser(kMaxInflation * u * (scale + size), exact_share * prior.spread(j)));
    Real allowed = larger(share * r.sd(j), keep(has_exact & !is_set_by_noise(j), least));
    return select(is_known(j), exact_share * scale, allowed);
  }

  // How large coordinate j would have to be to make up the terms of an exact row.
  template <class Terms>
  JMMSE_INLINE Real exact_scale(int j, Terms size) const {
    Real scale = largest(0, may_have_exact ? m : 0, [&](int i) INLINED {
      Real entry = magnitude(r.H(i, j));
      Real coefficient = select(entry > 0, entry, ratio_or_zero(row_prior_spread(i), prior.spread(j)));
      return ratio_or_zero(keep(is_exact(i), size(i)), coefficient);
    });
    return larger(scale, keep(is_known(j), prior.spread(j) * (u / x.in.given.exact_share)));
  }

  // How far rounding the noise and the prior could change each variance, and the log determinant.
  JMMSE_INLINE void find_variance_change() {
    bool dense_noise = x.in.has_dense_noise();
    Matrix<Scalar> of_prior = x.gain.block(m, n);
    log_det_error = 2 * u * team_sum(m, [&](int i) INLINED {
                      return sum(0, n, [&](int j) INLINED { return K(j, i) * magnitude(r.H(i, j)); });
                    });
    if (dense_noise)
      log_det_error =
          log_det_error + u * team_sum(m, [&](int i) INLINED { return abs2(noise_sd(i)) * r.precision(i); });
    each(0, n, [&](int j) INLINED {
      noise_reach(j) = dense_noise ? long_sum(m, [&](int i) INLINED { return K(j, i) * noise_sd(i); }) : 0;
      variance_change(j) = u * abs2(noise_reach(j));
      prior_reach(j) = 0;
    });
    if (form == kDiagonal) return;
    find_rounded_rows();

    Real inflation = team_sum(n, [&](int j) INLINED {
      return abs2(prior.spread(j) * sum(0, n, [&](int i) INLINED {
                    Mask counted = (prior.sd(i) != 0) | everywhere(form != kDense);
                    return keep(counted, magnitude(prior.Z(i, j)) * square_root(x.precision(m + i)));
                  }));
    });
    log_det_error = log_det_error + inflation * (form == kDense ? u : u * u);
    if (form == kDense && any(!team_all(n, [&](int i) INLINED { return prior.unresolved_sd(i) == 0; }))) {
      Matrix<Scalar> product = prior_gain;  // which is not in use yet
      multiply(n, n, n, adjoint(of_prior), prior.dropped(), into(product));
      each(0, n, [&](int j) INLINED {
        Real dropped = sum(0, n, [&](int i) INLINED { return real(product(j, i) * of_prior(i, j)); });
        variance_change(j) = variance_change(j) + magnitude(dropped);
      });
    }
    multiply(n, n, n, adjoint(of_prior), [&](int i, int j) INLINED { return rounded_Z(i, j); }, into(prior_gain));
    if (form == kDense) {
      return each(0, n, [&](int j) INLINED {
        prior_reach(j) = prior.size_of(prior_gain, j);
        variance_change(j) = variance_change(j) + u * abs2(prior_reach(j));
      });
    }
    multiply(n, n, factor_reach.cols, absolute(prior_gain), absolute(x.in.prior_matrix()),
             [&](int j, int c, Scalar value) INLINED { factor_reach(j, c) = real(value); });
    each(0, n, [&](int j) INLINED {
      loop(0, factor_gain.cols, [&](int c) INLINED {
        factor_gain(j, c) =
            magnitude(sum(0, n, [&](int i) INLINED { return conj(of_prior(i, j)) * prior.root(i, c); }));
      });
      Real overlap = sum(0, factor_gain.cols, [&](int c) INLINED { return factor_reach(j, c) * factor_gain(j, c); });
      // Beside exact rows a variance may die away, and need then only be right to a few roundings of the prior's.
      Real excused = keep(has_exact, kAgreementRoundings * prior.spread(j) * r.sd(j));
      variance_change(j) = variance_change(j) + 2 * u * larger(overlap - excused, 0);
    });
  }

  // By how much χ² would differ with what was dropped from a dense prior. Also sets that matrix times the multipliers.
  JMMSE_INLINE Real find_dropped_misfit() {
    Matrix<Scalar> multiplier = x.multiplier.block(m, n);
    multiply_vector(0, n, 0, n, prior.dropped(), multiplier,
                    [&](int i, Scalar value) INLINED { dropped_misfit(i) = value; });
    return magnitude(team_sum(n, [&](int i) INLINED { return real(conj(multiplier(i)) * dropped_misfit(i)); }));
  }

  // Sets |β|, and for a factor L also |Lᴴβ| and |L|ᵀ|β|.
  JMMSE_INLINE void find_prior_pulls() {
    Matrix<Scalar> multiplier = x.multiplier.block(m, n);
    each(0, n, [&](int j) INLINED {
      prior_multiplier(j) = magnitude(sum(0, n, [&](int i) INLINED { return conj(rounded_Z(i, j)) * multiplier(i); }));
    });
    auto L = x.in.prior_matrix();
    each(0, factor_pull.rows, [&](int c) INLINED {
      factor_pull(c) = magnitude(sum(0, n, [&](int i) INLINED { return conj(prior.root(i, c)) * multiplier(i); }));
      column_pull(c) = sum(0, n, [&](int j) INLINED { return magnitude(L(j, c)) * prior_multiplier(j); });
    });
  }

  const int n, m;
  const Exchange& x;
  const Response& r;
  const Innovations& prior;
  const Float u;
  const Form form;
  Matrix<Scalar> prior_gain;  // J = I - KH
  Matrix<Real> factor_gain;   // |J L|
  // How far each coordinate's error reaches into the noise and into the prior, were there no cancellation.
  Matrix<Real> noise_reach, prior_reach, factor_reach;
  Matrix<Real> noise_share;  // the part of each variance that comes from the noise
  Matrix<Scalar> dropped_misfit;
  Matrix<Real> variance_change, row_spread, row_prior_spread, terms;
  Matrix<Real> prior_multiplier, factor_pull, column_pull, is_rounded;
  Real log_det_error;
  Mask has_exact;
  bool may_have_exact;  // in any lane; it only spares work
};

// `value`, or NaN if it has no correct digit. One near 0 needs only to be right to within 1.
JMMSE_INLINE Real with_a_digit(Real value, Real error) {
  return select(error <= larger(magnitude(value) * Float(0.5), 1), value, not_a_number());
}
