// The fast path: a Cholesky solve in whitened coordinates, and a cheap test of whether to trust it.
// It has the four stages of stages.py: load (in model.h), factor, apply and store.
#pragma once

class Fast {
 public:
  JMMSE_INLINE Fast(Shape shape, Arena& arena)
      : n(shape.n),
        m(shape.m),
        shape(shape),
        model(shape, arena),
        form(model, arena),
        store(model, arena),
        bound(model, arena) {
    mean = arena.take(n);
    square = model.spare_square();
    column = arena.take<Real>(n > m || !has_responses() ? n : m);
    responses = arena.take(has_responses() ? m : 0, n);
    gain = arena.take(shape.has(kGain) ? n : 0, m);
  }

  // The Reals that take_private hands out.
  JMMSE_INLINE static constexpr int private_size(int n) {
    return Whitened::private_size(n) + Information::private_size(n) + n;
  }

  JMMSE_INLINE bool run(Group& group) { return run_stages(*this, group, model.load(group)); }

  JMMSE_INLINE Mask factor() {
    if (only_factors_prior()) {
      form.log_sd = 0;
      return team_all(n, [&](int j) INLINED { return model.penalty(j) != 0; });
    }
    form.factor();
    Mask trusted = measure_amplification();
    if (!has_responses()) return trusted;
    return trusted & find_responses(responses);
  }

  JMMSE_INLINE Mask apply() {
    if (only_factors_prior()) {
      chi2 = 0;
      fill(mean, model.in.mean);
      return is_all_finite(mean);
    }
    solve_for_z();
    return find_mean();
  }

  JMMSE_INLINE void store_data(Group& group) {
    store.fit(group, model, mean, chi2, form.log_sd);
    if (!shape.has(kMultiplier)) return;
    model.unwhiten(model.in.y);
    group.store(kMultiplier, model.in.y);
  }

  JMMSE_INLINE void store_model(Group& group) {
    if (shape.has(kPrecision)) {
      each(0, m, [&](int i) INLINED { column(i) = precision(responses, i); });
      group.store(kPrecision, column.block(0, m));
    }
    if (!store.wants_covariance() && !shape.has(kGain)) return;
    if (m > 0) form.update_factor();
    store.covariance(group, model, model.L);
    if (shape.has(kGain)) {
      multiply(n, n, m, model.L, adjoint(responses), into(gain));
      group.store(kGain, gain);
    }
  }

  // Sets `rows` to N⁻ᴴA T, so that the gain is the posterior's factor times its adjoint. Returns whether each row
  // leaves enough of its variance unexplained, 1 - leverage, for that and its residual to be more than rounding.
  JMMSE_INLINE Mask find_responses(Matrix<Scalar> rows) const {
    fill(rows, form.A);
    form.times_T(rows, false);
    model.unwhiten(rows);
    if (!wants_residuals()) return everywhere(true);
    // The leverage errs by the inflation of M, so the two losses multiply, and share one headroom.
    Real allowed = lesser(model.max_inflation(), kMaxInflation * model.max_inflation() / inflation);
    return team_all(m, [&](int i) INLINED { return precision(rows, i) * allowed >= model.noise_precision(i); });
  }

  // (S⁻¹)_ii.
  JMMSE_INLINE Real precision(Matrix<Scalar> rows, int i) const {
    return model.noise_precision(i) - row_square(rows, i);
  }

  const int n, m;
  const Shape shape;
  Whitened model;
  Information form;
  Store store;
  Matrix<Scalar> mean;

 protected:
  JMMSE_INLINE void solve_for_z() {
    chi2 = form.update(model.signal, shape.has(kMultiplier) || shape.is_reverse(), quiet);
  }

  // Returns whether it can be trusted.
  JMMSE_INLINE Mask find_mean() {
    Matrix<Scalar> prior_mean = model.in.mean;
    multiply_vector(0, n, 0, n, model.L, form.z, [&](int j, Scalar shift) INLINED { mean(j) = prior_mean(j) + shift; });
    return bound.holds(model, mean, chi2);
  }

  // As in a Kalman prediction.
  JMMSE_INLINE bool only_factors_prior() const { return m == 0 && !shape.is_reverse(); }

  JMMSE_INLINE bool wants_residuals() const {
    return shape.has(kPrecision) || shape.has(kMultiplier) || shape.is_reverse();
  }

  JMMSE_INLINE bool has_responses() const {
    return shape.has(kGain) || shape.has(kPrecision) || shape.has(kMultiplier);
  }

  JMMSE_INLINE Mask measure_amplification() {
    // With no flat coordinate M ≥ I, so that (M⁻¹)_jj ≤ 1. Unless the data are strong, the bound from the prior's
    // spread then settles it, with room for a χ² of a few times m.
    bound.prepare(model);
    Real &amplification = bound.amplification, by_data = bound.inflation_by_data();
    quiet = 0;
    Mask settled =
        (abs2(amplification) * Float(m + 100) <= kMaxMeanShift * kMaxMeanShift) &
        team_all(n, [&](int j) INLINED { return form.information(j) + 1 <= model.max_inflation() * model.penalty(j); });
    inflation = 1;  // without headroom, `find_responses` allows for any that is accurate
    if (!shape.shared && !any(!settled) && !(wants_residuals() && model.in.given.headroom() > 1)) return settled;

    inflation = largest_inflation();
    if (shape.shared) quiet = model.max_inflation() / inflation;
    Mask accurate = inflation <= model.max_inflation();
    if (shape.prior_form != kDiagonal) {
      fill(square, model.L);
      form.times_T(square, true);
    }
    Real through_H = team_sum(n, [&](int j) INLINED {
      Real variance = row_square(square, j) * (shape.prior_form == kDiagonal ? abs2(model.L(j, j)) : Real(1));
      return select(variance < model.largest(), square_root(model.column_square(j) * variance), infinity());
    });
    if (shape.prior_form != kDiagonal) by_data = lesser(prior_inflation(), by_data);
    amplification = select(settled, amplification, bound.amplification_from(model, through_H, by_data));
    return settled | (accurate & (amplification <= kMaxSdChange));
  }

  // The largest M_jj (M⁻¹)_jj, or NaN. Leaves T in `square`.
  JMMSE_INLINE Real largest_inflation() {
    fill(square, [&](int i, int j) INLINED { return identity(i, j); });
    form.times_T(square, true);
    each(0, n, [&](int j) INLINED { column(j) = (form.information(j) + model.penalty(j)) * row_square(square, j); });
    return select(is_all_finite(column.block(0, n)), largest(0, n, column), not_a_number());
  }

  // The sum of P_jj (P⁻¹)_jj, which is not finite if P is singular.
  JMMSE_INLINE Real prior_inflation() {
    solve_for_identity(model.L, column, square);
    return team_sum(n, [&](int j) INLINED { return model.prior_var(j) * row_square(square, j); });
  }

  RoundingBound bound;
  Matrix<Scalar> responses, gain;
  Real inflation, quiet, chi2;

  // Scratch, for a value on its way out or within one function.
  Matrix<Scalar> square;
  Matrix<Real> column;
};
