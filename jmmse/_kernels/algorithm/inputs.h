// A group of problems as loaded, and the first steps that every path shares. See inputs.py.
#pragma once

constexpr Float kAsymmetry = 1e-2;

// Averages C with its adjoint into its lower triangle, and returns whether the two were close.
// Rows and columns that are `left_out` become those of the identity.
template <class LeftOut>
JMMSE_INLINE Mask symmetrize(Matrix<Scalar> C, LeftOut left_out, Matrix<Real> sd, Matrix<Real> excess,
                             Matrix<Scalar> into) {
  each(0, C.rows, [&](int i) INLINED { sd(i) = square_root(select(left_out(i), Real(1), real(C(i, i)))); });
  each(0, C.rows, [&](int i) INLINED {
    Real allowed = sd(i) * kAsymmetry;
    Mask close = everywhere(true), out = left_out(i);
    loop(0, i + 1, [&](int j) INLINED {
      Mask dropped = out | left_out(j);
      Scalar lower = C(i, j), upper = conj(C(j, i));
      close = close & (dropped | (magnitude(lower - upper) <= allowed * sd(j)));
      into(i, j) = select(dropped, identity(i, j), lower * Real(0.5) + upper * Real(0.5));
    });
    excess(i) = keep(!close, Real(1));
  });
  return team_all(C.rows, [&](int i) INLINED { return excess(i) == 0; });
}

struct Inputs {
  Shape shape;
  Matrix<Scalar> mean, prior, H, y;
  Matrix<Real> variance;  // of the noise, once it is diagonal; infinite where y is not observed
  Matrix<Real> mask;
  Matrix<Scalar> unmapped, map, added;
  Matrix<Scalar> N;  // dense noise, then its Cholesky factor
  Matrix<Real> N_scale, N_excess;
  Mask noise_definite;
  Real noise_log_sd;  // log det N

  JMMSE_INLINE Inputs(Shape s, Arena& arena) : shape(s) {
    int dense = s.noise_form == kDense ? s.m : 0;
    mean = arena.take(s.n);
    prior = arena.take(s.n, s.prior_cols > s.n ? s.prior_cols : s.n);
    H = arena.take(s.m, s.n);
    y = arena.take(s.m);
    variance = arena.take<Real>(s.m > 0 ? s.m : 1);
    mask = arena.take<Real>(s.has(kMask) ? s.m : 0);
    N = arena.take(dense, dense);
    N_scale = arena.take<Real>(dense);
    N_excess = arena.take<Real>(dense);
    int mapped = s.has(kMap) ? s.n : 0;
    unmapped = arena.take(mapped ? s.prior_rows : 0, s.mapped_cols);
    map = arena.take(mapped, s.prior_rows);
    added = arena.take(mapped, s.prior_cols - s.mapped_cols);
  }

  JMMSE_INLINE Mask seen(int i) const { return variance(i) != infinity(); }

  // A diagonal prior is loaded into the memory of `prior`.
  JMMSE_INLINE Matrix<Real> prior_variances() const {
    return {reinterpret_cast<Real*>(prior.data), shape.prior_rows, 1, 1};
  }
  JMMSE_INLINE Real prior_variance(int j) const { return prior_variances()(shape.prior_rows == 1 ? 0 : j); }
  JMMSE_INLINE Matrix<Scalar> prior_matrix() const { return {prior.data, shape.n, shape.prior_cols, prior.stride}; }

  JMMSE_INLINE Mask is_flat(int j) const {
    if (shape.prior_form == kFactor) return everywhere(false);
    return (shape.prior_form == kDiagonal ? prior_variance(j) : real(prior(j, j))) == infinity();
  }

  // Loads the model and its first data. Afterwards the noise is diagonal.
  JMMSE_INLINE void load(Group& group) {
    if (shape.prior_form == kDiagonal)
      group.load(kPrior, prior_variances());
    else
      load_prior_matrix(group);
    if (shape.noise_form == kDense)
      group.load(kNoise, N);
    else
      group.load(kNoise, variance.block(0, shape.noise_rows));
    group.load(kH, H);
    group.load(kPriorMean, mean);
    group.load(kY, y);
    if (shape.has(kMask)) group.load_integers<unsigned char>(kMask, mask);
    group.wait();

    if (shape.noise_form == kDense) {
      each(0, shape.m, [&](int i) INLINED { variance(i) = select(real(N(i, i)) == infinity(), infinity(), Real(1)); });
    } else if (shape.noise_rows == 1) {
      each(1, shape.m, [&](int i) INLINED { variance(i) = variance(0); });
    }
    if (shape.has(kMask)) {
      each(0, shape.m, [&](int i) INLINED { variance(i) = select(mask(i) != 0, variance(i), infinity()); });
    }
    noise_definite = everywhere(true);
    noise_log_sd = 0;
    if (shape.noise_form == kDense) {
      noise_definite = symmetrize(N, [&](int i) INLINED { return !seen(i); }, N_scale, N_excess, N);
      noise_definite = noise_definite & cholesky(shape.m, N, N_scale, (16 + 2 * shape.m) * kRoundoff);
      noise_log_sd = -team_log_product(shape.m, N_scale);
      whiten(H);
      whiten(y);
    }
  }

  JMMSE_INLINE void load_prior_matrix(Group& group) {
    if (!shape.has(kMap)) return group.load(kPrior, prior_matrix());
    group.load(kPrior, unmapped);
    group.load(kMap, map);
    group.load(kAdded, added);
    group.wait();
    multiply(shape.n, map.cols, unmapped.cols, map, unmapped,
             [&](int i, int j, Scalar value) INLINED { prior(i, j) = value; });
    fill(Matrix<Scalar>{prior.data + unmapped.cols, shape.n, added.cols, prior.stride}, added);
  }

  JMMSE_INLINE void load_next_data(Group& group) {
    group.load(kPriorMean, mean);
    group.load(kY, y);
    group.wait();
    if (shape.noise_form == kDense) whiten(y);
  }

 private:
  // X = N⁻¹ X, over the rows that are seen.
  JMMSE_INLINE void whiten(Matrix<Scalar> X) {
    fill(X, [&](int i, int j) INLINED { return keep(seen(i), X(i, j)); });
    if (X.cols == 1) return solve_lower(shape.m, N, N_scale, X);
    divide_by_adjoint(
        X.cols, shape.m, false, [&](int j, int i) INLINED -> Scalar& { return X(i, j); },
        [&](int i, int k) INLINED { return conj(N(i, k)); }, N_scale);
  }
};
