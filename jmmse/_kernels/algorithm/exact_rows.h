// The fast path for a model with exact rows. It leaves pending those that repeat each other or determine a coordinate.
//
// To observe an exact row once more, with noise, changes no posterior. So the fast path first solves with a *stand-in*
// variance in its place. Then each exact row a of A projects z and its factor T: with s = |aT|², the innovation e and
// the gain k = T (aT)ᴴ / s, z becomes z + k e and T becomes T - k aT. The evidence gains the factor N(e; 0, s) / N(0;
// 0, 1).
#pragma once

class ExactRows : public Fast {
 public:
  JMMSE_INLINE ExactRows(Shape shape, Arena& arena) : Fast(shape, arena) {
    is_exact = arena.take<Real>(m);
    innovation_precision = arena.take<Real>(m);
    targets = arena.take(m);
    gains = arena.take(m, n);
    T = arena.take(n, n);
    shares = arena.take(n);
    stand_in_variances = arena.take<Real>(n);
    variances = arena.take<Real>(n);
  }

  // Only the careful path gives a covariance or a factor, which must be singular to within one rounding for a later
  // update to know a repeated row. So it takes each model's first problem, and n more must repay factoring twice.
  static bool suits(const Shape& s, Count problems_of_a_model) {
    return !s.has_dense_noise() && !s.is_reverse() && !s.has(kGain) && !s.has(kMultiplier) && !s.has(kPrecision) &&
           (!wants_matrix(s) || problems_of_a_model > s.n + 1);
  }

  JMMSE_INLINE bool run(Group& group) {
    Matrix<Real> noise = model.in.variance.block(0, shape.noise_rows);
    group.load(kNoise, noise);
    if (!any(!all_of(0, noise.rows, [&](int i) INLINED { return noise(i) != 0; }))) return true;
    Mask usable = model.load(group, [&]() INLINED { return put_stand_ins(); });
    return run_stages(*this, group, usable) || wants_matrix(shape);
  }

  JMMSE_INLINE Mask factor() {
    Mask trusted = Fast::factor();
    fill(T, identity);
    form.times_T(T, true);
    find_variances(stand_in_variances);
    Real determinant = 1;
    for_each_exact_row([&](int i) INLINED { determinant = determinant * project(i); });
    form.log_sd = form.log_sd - team_log_product(m, [&](int i) INLINED {
                    return select(is_exact(i) != 0, square_root(innovation_precision(i)), Real(1));
                  });
    find_variances(variances);

    // With the stand-ins, the covariance of the exact rows is under I, so no eigenvalue is under its determinant. That,
    // and the most that a variance has shrunk, bound the square of how much the projections magnify an error.
    Real shrinkage = largest(0, n, [&](int j) INLINED { return ratio_or_zero(stand_in_variances(j), variances(j)); });
    Mask stays_positive =
        all_of(0, n, [&](int j) INLINED { return (variances(j) > model.smallest()) | (stand_in_variances(j) == 0); });
    Real magnification = larger(shrinkage, 1) / determinant;
    bound.magnify(magnification * kMargin * kMargin);
    return trusted & stays_positive & (magnification <= kMaxInflation) & (bound.amplification <= kMaxSdChange);
  }

  JMMSE_INLINE Mask apply() {
    for_each_exact_row([&](int i) INLINED { targets(i) = model.in.y(i); });
    solve_for_z();
    for_each_exact_row([&](int i) INLINED {
      Scalar innovation = targets(i) - sum(0, n, [&](int j) INLINED { return form.A(i, j) * form.z(j); });
      chi2 = chi2 + abs2(innovation) * innovation_precision(i);
      each(0, n, [&](int j) INLINED { add_product(form.z(j), gains(i, j), innovation); });
    });
    return find_mean();
  }

  JMMSE_INLINE void store_model(Group& group) {
    if (wants_matrix(shape)) return store.status(group, everywhere(false), kOk);
    group.store(kVar, variances);
  }

 private:
  // A stand-in is this share of the variance that its row would have if the coordinates were independent. So the
  // projections change little, and M is about as well conditioned as without it.
  static constexpr Float kStandInShare = 0.125;
  // No verdict may depend on which results are read, so the bound must cover the careful path's test. That allows half
  // of the shift, and may overstate a product of complex numbers twice.
  static constexpr Float kMargin = 4;

  JMMSE_INLINE static bool wants_matrix(const Shape& s) { return s.has(kPosteriorFactor) || s.has(kCov); }

  // The processor takes a subnormal number for 0, but that has a mantissa.
  JMMSE_INLINE static Mask is_zero(Real a) {
    Real mantissa = a;
    take_exponent(mantissa);
    return (a == 0) & (mantissa == 1);
  }

  template <class F>
  JMMSE_INLINE void for_each_exact_row(F body) const {
    for (int i = first_exact; i < end_of_exact; ++i) {
      if (any(is_exact(i) != 0)) body(i);
    }
  }

  // Returns whether the model has an exact row.
  JMMSE_INLINE Mask put_stand_ins() {
    Inputs& in = model.in;
    Mask has_exact = everywhere(false);
    first_exact = m, end_of_exact = 0;
    for (int i = 0; i < m; ++i) {
      Mask row_is_exact = is_zero(in.variance(i));
      is_exact(i) = keep(row_is_exact, Real(1)), has_exact = has_exact | row_is_exact;
      if (any(row_is_exact)) first_exact = smaller(first_exact, i), end_of_exact = i + 1;
      model.weight(i) = ratio_or_zero(1, in.variance(i));
    }
    each(0, n, [&](int j) INLINED {
      Real information =
          long_sum(m, [&](int i) INLINED { return keep(model.weight(i) != 0, abs2(in.H(i, j)) * model.weight(i)); });
      variances(j) = ratio_or_zero(1, information + keep(model.penalty(j) != 0, 1 / model.prior_var(j)));
    });
    for_each_exact_row([&](int i) INLINED {
      Real of_row = sum(0, n, [&](int j) INLINED { return abs2(in.H(i, j)) * variances(j); });
      in.variance(i) = select(is_exact(i) != 0, of_row * kStandInShare, in.variance(i));
    });
    return has_exact;
  }

  // Sets the gain of row i and projects T, where the row is exact. Returns s there, and 1 elsewhere.
  JMMSE_INLINE Real project(int i) {
    multiply(1, n, n, form.A.block(i, 1), T, [&](int, int j, Scalar value) INLINED { shares(j) = value; });
    Real s = select(is_exact(i) != 0, sum(0, n, [&](int j) INLINED { return abs2(shares(j)); }), 1);
    innovation_precision(i) = is_exact(i) / s;
    each(0, n, [&](int j) INLINED {
      gains(i, j) = sum(0, n, [&](int k) INLINED { return T(j, k) * conj(shares(k)); }) * innovation_precision(i);
      loop(0, n, [&](int k) INLINED { T(j, k) = T(j, k) - gains(i, j) * shares(k); });
    });
    return s;
  }

  // The diagonal of L T (L T)ᴴ.
  JMMSE_INLINE void find_variances(Matrix<Real> diagonal) {
    multiply(n, n, n, model.L, T, into(square));
    each(0, n, [&](int j) INLINED { diagonal(j) = row_square(square, j); });
  }

  Matrix<Real> is_exact;              // 1 or 0
  int first_exact, end_of_exact;      // the range of the rows that are exact in any lane
  Matrix<Real> innovation_precision;  // 1 / s, and 0 for a noisy row
  Matrix<Scalar> targets;             // b, which the solve overwrites
  Matrix<Scalar> gains, T, shares;    // the last is aT
  Matrix<Real> stand_in_variances, variances;
};
