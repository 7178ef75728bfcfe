// Exchange the prior for the n strongest of the k = m + n rows, then solve by Cholesky. See exchange.py.
#pragma once

class Exchange {
 public:
  JMMSE_INLINE Exchange(Shape shape, Arena& arena)
      : n(shape.n),
        m(shape.m),
        k(m + n),
        in(shape, arena),
        orthogonalizer(n, n > shape.prior_cols ? n : shape.prior_cols, arena),
        prior(shape, arena),
        pivots(shape, arena) {
    Q = arena.take(k, n);
    V = arena.take(k, n);
    gain = arena.take(k, n);
    G = arena.take(n, n);
    root = arena.take(n, n);
    YQ = arena.take(n, n);
    sd = arena.take<Real>(k);
    weight = arena.take<Real>(k);
    precision = arena.take<Real>(k);
    tolerance = arena.take<Real>(k);
    pivot_sd = arena.take<Real>(n);
    scale = arena.take<Real>(n);
    Y_square = arena.take<Real>(n);
    pivot_tolerance = arena.take<Real>(n);
    mean = arena.take(n);
    at_pivots = arena.take(n);
    step = arena.take(n);
    residual = arena.take(k);
    multiplier = arena.take(k);
  }

  // The factor stage. `in` is loaded, with 0 in the rows that are not observed, and dense noise is whitened.
  JMMSE_OUTLINE void factor() {
    prior.find(in, orthogonalizer);
    each(0, k, [&](int i) INLINED {
      if (i >= m)
        sd(i) = prior.sd(i - m);
      else
        sd(i) = in.has_dense_noise() ? select(in.is_observed(i), Real(1), infinity()) : square_root(in.variance(i));
    });
    pivots.run(in, prior, sd);
    each(0, k, [&](int i) INLINED { weight(i) = keep((pivots.step_of(i) < 0) & (sd(i) != 0), 1 / sd(i)); });
    each(0, n, [&](int j) INLINED { pivot_sd(j) = pivots.at_pivot(j, sd); });

    fill(Q, [&](int i, int j) INLINED { return Y(i, j) * pivot_sd(j); });  // A, until it is divided
    fill(G, [&](int i, int j) INLINED { return identity(i, j); });
    add_gram(k, n, Q, G);
    cholesky(n, G, scale, 0);
    divide_by_adjoint(k, n, false, Q, G, scale);
    fill(root, [&](int i, int j) INLINED { return pivots.basis(i, j) * pivot_sd(j); });
    divide_by_adjoint(n, n, false, root, G, scale);
    log_sd = pivots.log_det - team_log_product(n, scale) -
             team_log_product(k, [&](int i) INLINED { return select(weight(i) > 0, weight(i), 1); });
    dof = team_sum(k, [&](int i) INLINED { return keep(weight(i) > 0, Real(1)); });
    find_responses();
  }

  // The apply stage: sets the mean, each row's multiplier, χ², and whether the exact rows agree.
  JMMSE_OUTLINE void estimate() {
    // Start from the θ that fits the pivot rows, so that what follows works on small numbers.
    fill(mean, in.mean);
    find_residual();
    add_to_mean(pivots.basis, at_pivots);
    find_residual();
    multiply_vector(0, k, 0, n, pivots.B, at_pivots,
                    [&](int i, Scalar value) INLINED { residual(i) = residual(i) - value; });
    consistent = pivots.has_exact ? exact_rows_agree() : everywhere(true);
    add_to_mean(pivots.basis, at_pivots);

    each(0, k, [&](int i) INLINED { residual(i) = keep(weight(i) != 0, residual(i) * weight(i)); });
    fill(step, [&](int, int) INLINED { return Scalar(0); });
    add_adjoint_product(Q, residual, step);
    add_to_mean(root, step);
    multiply_vector(0, k, 0, n, Q, step, [&](int i, Scalar value) INLINED { residual(i) = residual(i) - value; });
    solve_adjoint(n, G, scale, step);
    chi2 = team_sum(k, [&](int i) INLINED { return abs2(residual(i)); }) +
           team_sum(n, [&](int j) INLINED { return abs2(step(j)); });

    // The pivot rows balance the pull of the others: Bᴴλ = 0.
    Matrix<Scalar> pull = step;
    each(0, k, [&](int i) INLINED { multiplier(i) = residual(i) * weight(i); });
    fill(pull, [&](int, int) INLINED { return Scalar(0); });
    add_adjoint_product(pivots.B, multiplier, pull);
    each(0, k, [&](int i) INLINED { multiplier(i) = multiplier(i) - pivots.if_pivot(i, pull); });
  }

  // The weighted B. The whitened residuals of data d are D d, with D = diag(weight) - Y pivots.
  JMMSE_INLINE Scalar Y(int i, int j) const { return keep(weight(i) != 0, pivots.B(i, j) * weight(i)); }

  // |D d|².
  template <class F>
  JMMSE_INLINE Real residual_square(F d) {
    each(0, n, [&](int j) INLINED { at_pivots(j) = pivots.at_pivot(j, d); });
    return team_sum(k, [&](int i) INLINED {
      return abs2(d(i) * weight(i) - sum(0, n, [&](int j) INLINED { return Y(i, j) * at_pivots(j); }));
    });
  }

  // Row i of X.
  JMMSE_INLINE Matrix<Scalar> row(int i) const { return i < m ? in.H.block(i, 1) : prior.Z.block(i - m, 1); }

  // Σ |X_ij| size(j).
  template <class F>
  JMMSE_INLINE Real row_terms(int i, F size) const {
    return sum(0, n, [&, x = row(i)](int j) INLINED { return magnitude(x(0, j)) * size(j); });
  }

  // The length of row i of X Θ - B, over about one posterior sd of each column.
  JMMSE_INLINE Real defect(int i) const {
    Real total = 0;
    loop(0, tiles(n, kStrip), [&](int strip) INLINED {
      tile<1, kStrip>(0, strip * kStrip, 1, n, 0, n, row(i), pivots.basis, [&](int, int j, Scalar value) INLINED {
        total = total + abs2((value - pivots.B(i, j)) * (pivot_sd(j) * scale(j)));
      });
    });
    return square_root(total);
  }

  const int n, m, k;
  Inputs in;
  Orthogonalizer orthogonalizer;
  Innovations prior;
  Elimination pivots;
  Matrix<Real> sd, weight;
  Matrix<Scalar> root;     // a factor of the posterior covariance
  Matrix<Scalar> gain;     // Γᴴ, k x n
  Matrix<Scalar> V;        // DᴴQ, so that Π = DᴴD - V Vᴴ
  Matrix<Real> precision;  // the diagonal of Π
  Real log_sd, dof;

  Matrix<Scalar> mean, multiplier;
  Real chi2;
  Mask consistent;

 private:
  // See `_responses` in careful.py.
  JMMSE_INLINE void find_responses() {
    multiply(n, k, n, [&](int j, int i) INLINED { return conj(Y(i, j)); }, Q, into(YQ));
    each(0, n, [&](int j) INLINED { Y_square(j) = long_sum(k, [&](int i) INLINED { return abs2(Y(i, j)); }); });
    fill(V, [&](int i, int c) INLINED { return Q(i, c) * weight(i) - pivots.if_pivot(i, YQ.columns(c, 1)); });
    each(0, k, [&](int i) INLINED {
      precision(i) = larger(abs2(weight(i)) + pivots.if_pivot(i, Y_square) - row_square(V, i), 0);
    });
    multiply(k, n, n, V, adjoint(root), into(gain));
    fill(gain, [&](int i, int c) INLINED {
      return gain(i, c) + pivots.if_pivot(i, [&](int j) INLINED { return conj(pivots.basis(c, j)); });
    });
  }

  // d - X mean, and its entries at the pivots.
  JMMSE_INLINE void find_residual() {
    multiply_vector(0, m, 0, n, in.H, mean, [&](int i, Scalar value) INLINED { residual(i) = in.y(i) - value; });
    multiply_vector(
        0, n, 0, n, prior.Z, [&](int j) INLINED { return in.mean(j) - mean(j); },
        [&](int i, Scalar value) INLINED { residual(m + i) = value; });
    each(0, n, [&](int j) INLINED { at_pivots(j) = pivots.at_pivot(j, residual); });
  }

  JMMSE_INLINE void add_to_mean(Matrix<Scalar> directions, Matrix<Scalar> amounts) {
    multiply_vector(0, n, 0, n, directions, amounts, [&](int i, Scalar value) INLINED { mean(i) = mean(i) + value; });
  }

  // Each exact row may miss the θ that fits the pivot rows by its own rounding, and theirs.
  JMMSE_INLINE Mask exact_rows_agree() {
    each(0, k, [&](int i) INLINED {
      Real terms = row_terms(i, [&](int j) INLINED { return magnitude(mean(j)) + magnitude(in.mean(j)); });
      terms = terms + (i < m ? magnitude(in.y(i)) : prior.size_of(prior.Z, i - m));
      Real unresolved = i < m ? Real(0) : prior.unresolved_sd(i - m) * kAgreementSds;
      tolerance(i) = keep(sd(i) == 0, terms * (kAgreementRoundings * in.given.roundoff) + unresolved);
    });
    each(0, n, [&](int j) INLINED { pivot_tolerance(j) = pivots.at_pivot(j, tolerance); });
    return team_all(k, [&](int i) INLINED {
      Real inherited = sum(0, n, [&](int j) INLINED { return magnitude(pivots.B(i, j)) * pivot_tolerance(j); });
      return (sd(i) > 0) | (magnitude(residual(i)) <= tolerance(i) + inherited);
    });
  }

  Matrix<Scalar> G, Q;  // the Cholesky factor of I + AᴴA, where A = Y pivot_sd, and A G⁻ᴴ
  Matrix<Scalar> YQ, residual, at_pivots, step;
  Matrix<Real> pivot_sd, scale, Y_square, tolerance, pivot_tolerance;
};
