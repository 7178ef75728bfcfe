// The fast path: a Cholesky solve in whitened coordinates, and a cheap test of whether to trust it.
// It has the four stages of fast.py, which derives the test: load, factor, apply and store.
#pragma once

class Fast {
 public:
  JMMSE_INLINE Fast(Shape shape, Arena& arena)
      : n(shape.n), m(shape.m), shape(shape), model(shape, arena), side(model, arena) {
    mean = arena.take(n);
    number = arena.take<Real>(1);
    square = {model.in.prior.data, n, n, model.L.stride};
    column = arena.take<Real>(n > m || !has_responses() ? n : m);
    responses = arena.take(has_responses() ? m : 0, n);
    gain = arena.take(shape.has(kGain) ? n : 0, m);
    offset_weight = arena.take_private<Real>(n);
  }

  // The Reals that take_private hands out.
  JMMSE_INLINE static constexpr int private_size(int n) {
    return Whitened::private_size(n) + UnknownsSide::private_size(n) + n;
  }

  // Returns whether it leaves any problem of this group pending.
  JMMSE_INLINE bool run(Group& group) {
    Mask trusted = load(group);
    trusted = trusted & factor();
    if (!shape.shared && !any(trusted)) {  // the next path will write all the rest
      store_status(group, trusted, trusted);
      return true;
    }
    Mask all_accepted = trusted;
    for (Count step = 0;;) {
      Mask accepted = apply(shape.has(kMultiplier));
      all_accepted = all_accepted & accepted;
      store(group);
      store_status(group, trusted, accepted);
      if (!shape.shared || !group.go_to_next_work(step)) break;
      model.load_next_data(group);
    }
    group.go_to_model();
    store_model(group);
    return any(!all_accepted);
  }

  // Each stage returns whether its results can be trusted.

  JMMSE_INLINE Mask load(Group& group) { return model.load(group); }

  JMMSE_INLINE Mask factor() {
    // With no observations, as in a Kalman prediction, all that is asked for is the prior's factor.
    if (m == 0 && !shape.is_reverse()) {
      side.log_sd = amplification = 0;
      each(0, n, [&](int j) INLINED { offset_weight(j) = 0; });
      return team_all(n, [&](int j) INLINED { return model.penalty(j) != 0; });
    }
    side.factor();
    Mask trusted = measure_amplification();
    if (!has_responses()) return trusted;
    return trusted & find_responses(responses);
  }

  JMMSE_INLINE Mask apply(bool residual_wanted) {
    Matrix<Scalar> prior_mean = model.in.mean;
    if (m == 0 && !shape.is_reverse()) {
      chi2 = 0;
      fill(mean, prior_mean);
    } else {
      chi2 = side.update(model.signal, residual_wanted, quiet);
      multiply_vector(0, n, 0, n, model.L, side.z,
                      [&](int j, Scalar shift) INLINED { mean(j) = prior_mean(j) + shift; });
    }
    Real offset =
        team_sum(n, [&](int j) INLINED { return offset_weight(j) * (magnitude(mean(j)) + magnitude(prior_mean(j))); });
    return offset + amplification * square_root(chi2) <= 2 * kMaxMeanShift;
  }

  // Sets `rows` to N⁻ᴴA T, so that the gain is the posterior's factor times its adjoint. Returns whether each row
  // leaves enough of its variance unexplained, 1 - leverage, for that and its residual to be more than rounding.
  JMMSE_INLINE Mask find_responses(Matrix<Scalar> rows) const {
    fill(rows, side.A);
    side.times_T(rows, false);
    model.unwhiten(rows);
    if (!shape.has(kPrecision) && !shape.has(kMultiplier) && !shape.is_reverse()) return everywhere(true);
    return team_all(
        m, [&](int i) INLINED { return precision(rows, i) * model.max_inflation() >= model.noise_precision(i); });
  }

  // (S⁻¹)_ii.
  JMMSE_INLINE Real precision(Matrix<Scalar> rows, int i) const {
    return model.noise_precision(i) - row_square(rows, i);
  }

  JMMSE_INLINE void store_status(Group& group, Mask trusted, Mask accepted) {
    set(number, select(trusted, select(accepted, Real(kOk), Real(kPendingData)), Real(kPendingModel)));
    group.store_as<int>(shape.progress(), number);
  }

  const int n, m;
  const Shape shape;
  Whitened model;
  UnknownsSide side;
  Matrix<Scalar> mean;

 private:
  JMMSE_INLINE bool has_responses() const {
    return shape.has(kGain) || shape.has(kPrecision) || shape.has(kMultiplier);
  }

  // Sets the terms of the bound that `apply` tests, with the roundoff and the margin in them.
  JMMSE_INLINE Mask measure_amplification() {
    Given given = model.in.given;
    Float rounding = given.roundoff * (given.headroom() == 1 ? kFastMargin : 1);
    Real noise_inflation = model.noise_inflation(), noise_gain = square_root(noise_inflation);
    each(0, n,
         [&](int j) INLINED { offset_weight(j) = square_root(model.column_square(j)) * noise_gain * (2 * rounding); });

    // `prior_inflation` bounds the square of how much the data magnify a change in the prior.
    auto total = [&](Real through_H, Real prior_inflation) INLINED {
      Real through_prior = shape.prior_form == kDiagonal     ? Real(0)
                           : shape.prior_form == kTriangular ? 2 * square_root(prior_inflation)
                                                             : prior_inflation;
      return (through_H * noise_gain + through_prior + noise_inflation) * rounding;
    };

    // The prior's spread bounds the posterior's, and with no flat coordinate M ≥ I, so that (M⁻¹)_jj ≤ 1.
    // Unless the data are strong, that settles it, with room for a χ² of a few times m.
    Real strength = team_sum(n, [&](int j) INLINED { return model.column_square(j) * model.prior_var(j); });
    Real by_data = 1 + 4 * noise_inflation * strength;
    amplification = total(square_root(strength * Float(n)), by_data);
    quiet = 0;
    Mask settled =
        (abs2(amplification) * Float(m + 100) <= kMaxMeanShift * kMaxMeanShift) &
        team_all(n, [&](int j) INLINED { return side.information(j) + 1 <= model.max_inflation() * model.penalty(j); });
    if (!shape.shared && !any(!settled)) return settled;

    Real inflation = largest_inflation();
    if (shape.shared) quiet = model.max_inflation() / inflation;
    Mask accurate = inflation <= model.max_inflation();
    if (shape.prior_form != kDiagonal) {
      fill(square, model.L);
      side.times_T(square, true);
    }
    Real through_H = team_sum(n, [&](int j) INLINED {
      Real variance = row_square(square, j) * (shape.prior_form == kDiagonal ? abs2(model.L(j, j)) : Real(1));
      return select(variance < model.largest(), square_root(model.column_square(j) * variance), infinity());
    });
    if (shape.prior_form != kDiagonal) by_data = lesser(prior_inflation(), by_data);
    amplification = select(settled, amplification, total(through_H, by_data));
    return settled | (accurate & (amplification <= kMaxSdChange));
  }

  // The largest M_jj (M⁻¹)_jj, or NaN. Leaves T in `square`.
  JMMSE_INLINE Real largest_inflation() {
    fill(square, [&](int i, int j) INLINED { return identity(i, j); });
    side.times_T(square, true);
    each(0, n, [&](int j) INLINED { column(j) = (side.information(j) + model.penalty(j)) * row_square(square, j); });
    return select(is_all_finite(column.block(0, n)), largest(0, n, column), not_a_number());
  }

  // The sum of P_jj (P⁻¹)_jj, which is not finite if P is singular.
  JMMSE_INLINE Real prior_inflation() {
    solve_for_identity(model.L, column, square);
    return team_sum(n, [&](int j) INLINED { return model.prior_var(j) * row_square(square, j); });
  }

  JMMSE_INLINE void store_number(Group& group, Slot slot, Real value) {
    set(number, value);
    group.store(slot, number);
  }

  JMMSE_INLINE void store(Group& group) {
    group.store(kMean, mean);
    if (shape.has(kLogEvidence)) {
      store_number(group, kLogEvidence, log_density(chi2, model.noise_log_sd + side.log_sd, model.dof));
    }
    if (shape.has(kChi2)) store_number(group, kChi2, chi2);
    if (shape.has(kDof)) store_number(group, kDof, model.dof);
    if (!shape.has(kMultiplier)) return;
    model.unwhiten(model.in.y);
    group.store(kMultiplier, model.in.y);
  }

  JMMSE_INLINE void store_model(Group& group) {
    if (shape.has(kPrecision)) {
      each(0, m, [&](int i) INLINED { column(i) = precision(responses, i); });
      group.store(kPrecision, column.block(0, m));
    }
    if (!shape.has(kPosteriorFactor) && !shape.has(kCov) && !shape.has(kVar) && !shape.has(kGain)) return;
    if (m > 0) side.update_factor();
    Matrix<Scalar> F = model.L;
    if (shape.has(kPosteriorFactor)) {
      fill(square, F);
      group.store(kPosteriorFactor, square);
    }
    if (shape.has(kCov)) {
      multiply_out(F, true, square);
      group.store(kCov, square);
    }
    if (shape.has(kVar)) {
      each(0, n, [&](int j) INLINED { column(j) = row_square(F.columns(0, j + 1), j); });
      group.store(kVar, column.block(0, n));
    }
    if (shape.has(kGain)) {
      multiply(n, n, m, F, adjoint(responses), into(gain));
      group.store(kGain, gain);
    }
  }

  // Scratch, for a value on its way out or within one function. `square` is the prior's memory, free once L is known.
  Matrix<Scalar> square;
  Matrix<Real> number, column;

  Matrix<Scalar> responses, gain;
  Matrix<Real> offset_weight;  // how many standard deviations a unit of each coordinate may shift the mean
  Real amplification, quiet, chi2;
};
