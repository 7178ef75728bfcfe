// The careful path: solves any problem that has an answer, and says why another has none. See careful.py.
#pragma once

class Careful {
 public:
  JMMSE_INLINE Careful(Shape shape, Arena& arena)
      : n(shape.n), m(shape.m), shape(shape), x(shape, arena), rounding(x, response, arena) {
    // With diagonal noise the exchange works on the rows as they were given.
    bool dense = shape.noise_form == kDense;
    response.H = dense ? arena.take(m, n) : x.in.H;
    response.y = dense ? arena.take(m) : x.in.y;
    response.gain = dense ? arena.take(m, n) : x.gain.block(0, m);
    response.multiplier = dense ? arena.take(m) : x.multiplier.block(0, m);
    response.precision = dense ? arena.take<Real>(m) : x.precision.block(0, m);
    response.sd = arena.take<Real>(n);
    row_error = arena.take<Real>(m + n);
    number = arena.take<Real>(1);
    column = arena.take<Real>(n);
    square = arena.take(n, n);
    gain = arena.take(shape.has(kGain) ? n : 0, m);
  }

  JMMSE_INLINE void run(Group& group) {
    load(group);
    Real model_status = factor(), status;
    for (Count step = 0;;) {
      status = model_status;
      Real data_status = apply();
      require(status, data_status == 0, data_status);
      store(group, status);
      if (!shape.shared || !group.go_to_next_work(step)) break;
      x.in.load_data(group, true);
      prepare(x.in.y, response.y);
    }
    group.go_to_model();
    // The results of a model that others share do not depend on how one problem's data fared.
    store_model(group, shape.shared ? model_status : status);
  }

 private:
  JMMSE_INLINE void load(Group& group) {
    x.in.load(group);
    prepare(x.in.H, response.H);
    prepare(x.in.y, response.y);
  }

  // Drops what is missing. With dense noise, keeps that in `given` and whitens.
  JMMSE_INLINE void prepare(Matrix<Scalar> rows, Matrix<Scalar> given) {
    x.in.drop_missing(rows);
    if (!x.in.has_dense_noise()) return;
    fill(given, rows);
    x.in.dense.whiten(rows);
  }

  // Returns the model's status.
  JMMSE_INLINE Real factor() {
    x.factor();
    Mask arithmetic_holds = remove_residue();
    if (x.in.has_dense_noise()) unwhiten_responses();
    Real status = first_model_fault(), rounding_status = rounding.of_model();
    if (shape.only_evidence) return status;
    require(status, rounding_status == 0, rounding_status);
    require(status, arithmetic_holds, kIllConditioned);
    return status;
  }

  // Returns the status of the data.
  JMMSE_INLINE Real apply() {
    x.estimate();
    if (x.in.has_dense_noise()) {
      fill(response.multiplier, x.multiplier);
      x.in.dense.unwhiten(response.multiplier);
    }
    Real status = kOk, rounding_status = rounding.of_data();
    require(status, is_all_finite(x.in.mean), kInvalidPrior);
    require(status, is_all_finite(response.y), kInvalidY);
    require(status, all_fit(x.mean) & fits(x.chi2) & all_fit(response.y) & all_fit(x.in.mean), kOverflow);
    require(status, x.consistent, kContradictory);
    if (shape.only_evidence) return status;
    require(status, rounding_status == 0, rounding_status);
    if (shape.prior_form == kDense) require(status, !belies_singularity(), kImpreciseCovariance);
    if (x.in.has_dense_noise()) require(status, survives_whitening(), kIllConditioned);
    return status;
  }

  // Sets each sd, to 0 where exact rows leave only the arithmetic's residue. Returns whether that error is small in
  // the other rows. See `_without_residue` in careful.py.
  JMMSE_INLINE Mask remove_residue() {
    Matrix<Real> sd = response.sd;
    each(0, n, [&](int j) INLINED { sd(j) = square_root(row_square(x.root, j)); });
    each(0, x.k, [&](int i) INLINED {
      Real measured = x.defect(i), rounded = x.row_terms(i, sd) * kRoundoff;
      row_error(i) = select(x.sd(i) == 0, kArithmeticRoundings * rounded + 2 * measured, larger(measured, rounded));
    });
    Mask holds = team_all(n, [&](int j) INLINED {
      auto through = [&](int i) INLINED { return magnitude(x.gain(i, j)) * row_error(i); };
      Real residue = long_sum(x.k, [&](int i) INLINED { return keep(x.sd(i) == 0, through(i)); });
      Real error = long_sum(x.k, [&](int i) INLINED { return keep(x.sd(i) != 0, through(i)); });
      Mask known = sd(j) <= residue;
      loop(0, n, [&](int c) INLINED { x.root(j, c) = keep(!known, x.root(j, c)); });
      sd(j) = keep(!known, sd(j));
      return known | (error <= sd(j) * kMaxSdChange);
    });
    Real leak = team_sum(x.k, [&](int i) INLINED { return keep(x.sd(i) != 0, x.precision(i) * abs2(row_error(i))); });
    return holds & (leak <= 2 * kMaxSdChange);
  }

  // K = K_white N⁻¹, and (S⁻¹)_ii is the χ² of a y that is 1 in row i: |D d|² - |Vᴴd|² for the whitened d.
  JMMSE_INLINE void unwhiten_responses() {
    Matrix<Scalar> V = x.V.block(0, m);  // the exchange has finished with it
    fill(response.gain, x.gain);
    x.in.dense.unwhiten(response.gain);
    x.in.dense.unwhiten(V);
    for (int i = 0; i < m; ++i) {
      Real square =
          x.residual_square([&](int row) INLINED { return row < m ? x.in.dense.whitener(row, i) : Scalar(0); });
      set(response.precision.block(i, 1), keep(x.in.is_observed(i), larger(square - row_square(V, i), 0)));
    }
  }

  JMMSE_INLINE Real first_model_fault() const {
    const Inputs& in = x.in;
    auto variances = [&](auto holds) INLINED {
      return team_all(m, [&](int i) INLINED { return (!in.is_observed(i)) | holds(in.variance(i)); });
    };
    auto squares_fit = [&](Matrix<Real> sd)
                           INLINED { return team_all(n, [&](int j) INLINED { return fits(abs2(sd(j))); }); };
    Real status = kOk;
    require(status, x.prior.valid, kInvalidPrior);
    require(status, in.dense.is_definite() & variances([&](Real v) INLINED { return v >= 0; }), kInvalidNoise);
    require(status, is_all_finite(response.H), kInvalidH);
    // An argument beyond the range of float32 arrives at the nearest end of it.
    require(status,
            variances([&](Real v) INLINED { return fits(v); }) & squares_fit(x.prior.spread) & all_fit(response.H),
            kOverflow);
    require(status, variances([&](Real v) INLINED { return (v == 0) | (v > in.given.smallest); }), kUnderflow);
    require(status, x.pivots.determined, kUndetermined);
    require(status, squares_fit(response.sd), kOverflow);
    return status;
  }

  // Whether a number is inside the range of the inputs' type, by more than a rounding.
  JMMSE_INLINE Mask fits(Real size) const { return size < x.in.given.largest * (1 - 2 * x.in.given.roundoff); }

  JMMSE_INLINE Mask all_fit(Matrix<Scalar> a) const {
    return team_all(a.rows, [&](int i) INLINED {
      return all_of(0, a.cols, [&](int j) INLINED { return fits(magnitude(a(i, j))); });
    });
  }

  // Whether the data misfit a singular dense prior grossly, in a way that its rounding would explain.
  JMMSE_INLINE Mask belies_singularity() const {
    Real null_pull = team_sum(n, [&](int i) INLINED {
      return keep(x.prior.sd(i) == 0, x.prior.size_of(x.prior.Z, i) * magnitude(x.multiplier(m + i)));
    });
    return (x.chi2 - rounding.chi2_error > 2 * x.dof + kImplausibleChi2) &
           (abs2(null_pull) * x.in.given.roundoff > x.chi2);
  }

  // Whitening adds multiples of a precise row to the others, whose own terms may then be lost in the arithmetic.
  JMMSE_INLINE Mask survives_whitening() {
    each(0, m, [&](int i) INLINED {
      row_error(i) =
          (magnitude(x.in.y(i)) + x.row_terms(i, [&](int j) INLINED { return magnitude(x.mean(j)); })) * kRoundoff;
    });
    return team_all(n, [&](int j) INLINED {
      Real shift = long_sum(m, [&](int i) INLINED { return magnitude(x.gain(i, j)) * row_error(i); });
      return (response.sd(j) == 0) | (shift <= response.sd(j) * kMaxMeanShift);
    });
  }

  // Stores a result, with NaN where the status is not OK.
  template <class T>
  JMMSE_INLINE void store_result(Group& group, Slot slot, Matrix<T> result, Real status) {
    if (!shape.has(slot)) return;
    fill(result, [&](int i, int j) INLINED { return select(status == 0, result(i, j), T(Real(not_a_number()))); });
    group.store(slot, result);
  }

  JMMSE_INLINE void store_number(Group& group, Slot slot, Real value, Real status) {
    set(number, value);
    store_result(group, slot, number, status);
  }

  JMMSE_INLINE void store(Group& group, Real status) {
    Real log_evidence = log_density(x.chi2, x.log_sd + x.in.dense.log_sd(), x.dof);
    store_result(group, kMean, x.mean, status);
    store_result(group, kMultiplier, response.multiplier, status);
    store_number(group, kLogEvidence, with_a_digit(log_evidence, rounding.evidence_error * kDensityPower), status);
    store_number(group, kChi2, with_a_digit(x.chi2, rounding.chi2_error), status);
    store_number(group, kDof, x.dof, status);
    set(number, status);
    group.store_as<int>(kStatus, number);
  }

  JMMSE_INLINE void store_model(Group& group, Real status) {
    store_result(group, kPrecision, response.precision, status);
    fill(gain, adjoint(response.gain));
    store_result(group, kGain, gain, status);
    each(0, n, [&](int j) INLINED { column(j) = abs2(response.sd(j)); });
    store_result(group, kVar, column, status);
    if (shape.has(kCov)) multiply_out(x.root, false, square);
    store_result(group, kCov, square, status);
    if (!shape.has(kPosteriorFactor)) return;
    // The Cholesky factor of root rootᴴ comes from making the rows of root orthogonal in turn.
    x.orthogonalizer.run(x.root, Orthogonalizer::kInTurn, column, square.columns(0, 0), square);
    each(0, n, [&](int j) INLINED { square(j, j) = Scalar(column(j)); });
    store_result(group, kPosteriorFactor, square, status);
  }

  const int n, m;
  const Shape shape;
  Exchange x;
  Response response;
  Rounding rounding;
  Matrix<Real> row_error;  // how far the arithmetic leaves each row off
  // Scratch, for a value on its way out.
  Matrix<Real> number, column;
  Matrix<Scalar> square, gain;
};
