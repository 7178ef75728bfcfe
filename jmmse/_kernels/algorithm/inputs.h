// A group of problems as it is loaded, which every path shares. See inputs.py.
#pragma once

// Averages C with its adjoint into the lower triangle of `mean`, and returns whether the two were close. Rows and
// columns that are `left_out` become those of the identity. Also sets the standard deviations.
template <class LeftOut>
JMMSE_INLINE Mask symmetrize(Matrix<Scalar> C, LeftOut left_out, Matrix<Real> sd, Matrix<Scalar> mean) {
  each(0, C.rows, [&](int i) INLINED { sd(i) = square_root(select(left_out(i), Real(1), real(C(i, i)))); });
  return team_all(C.rows, [&](int i) INLINED {
    Real allowed = sd(i) * kMaxAsymmetry;
    Mask out = left_out(i);
    return all_of(0, i + 1, [&](int j) INLINED {
      Mask dropped = out | left_out(j);
      Scalar lower = C(i, j), upper = conj(C(j, i));
      mean(i, j) = select(dropped, identity(i, j), lower * Real(0.5) + upper * Real(0.5));
      return dropped | (magnitude(lower - upper) <= allowed * sd(j));
    });
  });
}

// Rounding the entries of a singular k x k matrix leaves a pivot of up to about this share of its variance.
JMMSE_INLINE Float null_pivot(int k, Given given) { return kRankRoundings * (4 + k) * given.roundoff; }

// Dense noise as R = N Nᴴ, over the rows that are observed. With diagonal noise it is empty.
class DenseNoise {
 public:
  JMMSE_INLINE DenseNoise(int m, Arena& arena)
      : N(arena.take(m, m)),
        sd(arena.take<Real>(m)),
        precision(arena.take<Real>(m)),
        scale_(arena.take<Real>(m)),
        definite_(arena.take<Real>(m > 0)) {}

  // N holds R.
  template <class Missing>
  JMMSE_INLINE void factor(Missing missing, Given given) {
    int m = N.rows;
    Mask definite = symmetrize(N, missing, sd, N);
    definite = definite & cholesky(m, N, scale_, null_pivot(m, given));
    set(definite_, keep(definite, Real(1)));
    // (R⁻¹)_ii is the squared length of column i of N⁻¹, which is solved for in row i of the unused upper triangle.
    each(0, m, [&](int i) INLINED {
      Real length = abs2(scale_(i));
      loop(i + 1, m, [&](int j) INLINED {
        Scalar known = N(j, i) * scale_(i) + sum(i + 1, j, [&](int k) INLINED { return N(j, k) * N(i, k); });
        length = length + abs2(N(i, j) = known * -scale_(j));
      });
      precision(i) = keep(!missing(i), length);
    });
  }

  JMMSE_INLINE Mask is_definite() const { return N.rows ? definite_(0) != 0 : everywhere(true); }
  JMMSE_INLINE Real log_sd() const { return -team_log_product(N.rows, scale_); }

  // An entry of N⁻¹.
  JMMSE_INLINE Scalar whitener(int i, int j) const { return i < j ? Scalar(0) : i == j ? Scalar(scale_(i)) : N(j, i); }

  // An entry of R⁻¹, on or under the diagonal.
  JMMSE_INLINE Scalar inverse(int i, int j) const {
    return whitener(i, j) * scale_(i) + sum(i + 1, N.rows, [&](int k) INLINED { return conj(N(i, k)) * N(j, k); });
  }

  // X = N⁻¹ X.
  JMMSE_INLINE void whiten(Matrix<Scalar> X) const { solve_lower_columns(N, scale_, X); }

  // X = N⁻ᴴ X.
  JMMSE_INLINE void unwhiten(Matrix<Scalar> X) const {
    for (int j = 0; j < X.cols; ++j) solve_adjoint(N.rows, N, scale_, X.columns(j, 1));
  }

  Matrix<Scalar> N;
  Matrix<Real> sd, precision;  // the roots of the diagonal of R, and the diagonal of R⁻¹

 private:
  Matrix<Real> scale_, definite_;
};

struct Inputs {
  Shape shape;
  Given given;
  Matrix<Scalar> mean, prior, H, y;
  Matrix<Real> variance;  // of each row's noise; infinite where y is not observed
  Matrix<Real> mask;
  Matrix<Scalar> unmapped, map, added;
  DenseNoise dense;

  JMMSE_INLINE Inputs(Shape s, Arena& arena) : shape(s), given(s), dense(s.noise_form == kDense ? s.m : 0, arena) {
    mean = arena.take(s.n);
    prior = arena.take(s.n, s.prior_cols > s.n ? s.prior_cols : s.n);
    H = arena.take(s.m, s.n);
    y = arena.take(s.m);
    variance = arena.take<Real>(s.m > 0 ? s.m : 1);
    mask = arena.take<Real>(s.has(kMask) ? s.m : 0);
    int mapped = s.has(kMap) ? s.n : 0;
    unmapped = arena.take(mapped ? s.prior_rows : 0, s.mapped_cols);
    map = arena.take(mapped, s.prior_rows);
    added = arena.take(mapped, s.prior_cols - s.mapped_cols);
  }

  JMMSE_INLINE Mask is_observed(int i) const { return variance(i) != infinity(); }
  JMMSE_INLINE bool has_dense_noise() const { return shape.noise_form == kDense; }

  // A diagonal prior is loaded into the memory of `prior`.
  JMMSE_INLINE Matrix<Real> prior_variances() const {
    return {reinterpret_cast<Real*>(prior.data), shape.prior_rows, 1, 1};
  }
  JMMSE_INLINE Real prior_variance(int j) const { return prior_variances()(shape.prior_rows == 1 ? 0 : j); }
  JMMSE_INLINE Matrix<Scalar> prior_matrix() const { return prior.columns(0, shape.prior_cols); }

  JMMSE_INLINE Mask is_flat(int j) const {
    if (shape.prior_form == kFactor) return everywhere(false);
    return (shape.prior_form == kDiagonal ? prior_variance(j) : real(prior(j, j))) == infinity();
  }

  // Whether a flat direction is no coordinate: see `flat_slopes` in inputs.py.
  JMMSE_INLINE Mask is_slanted() const {
    if (shape.prior_form != kTriangular || !any(!team_all(shape.n, [&](int j) INLINED { return !is_flat(j); })))
      return everywhere(false);
    return !team_all(shape.n, [&](int i) INLINED {
      return is_flat(i) | all_of(0, i, [&](int j) INLINED { return (magnitude(prior(i, j)) == 0) | !is_flat(j); });
    });
  }

  // Loads the model and its first data.
  JMMSE_INLINE void load(Group& group) {
    // Dense noise that all problems share is factored by the first group that uses this workspace.
    bool has_noise =
        has_dense_noise() && group.follows_another() && group.is_same_for_all(kNoise) && group.is_same_for_all(kMask);
    if (shape.prior_form == kDiagonal)
      group.load(kPrior, prior_variances());
    else
      load_prior_matrix(group);
    if (!has_dense_noise())
      group.load(kNoise, variance.block(0, shape.noise_rows));
    else if (!has_noise)
      group.load(kNoise, dense.N);
    group.load(kH, H);
    if (shape.has(kMask)) group.load_as<unsigned char>(kMask, mask);
    load_data(group, true);
    if (has_noise) return;

    if (has_dense_noise())
      each(0, shape.m, [&](int i) INLINED { variance(i) = real(dense.N(i, i)); });
    else if (shape.noise_rows == 1)
      each(1, shape.m, [&](int i) INLINED { variance(i) = variance(0); });
    if (shape.has(kMask)) {
      each(0, shape.m, [&](int i) INLINED { variance(i) = select(mask(i) != 0, variance(i), infinity()); });
    }
    if (has_dense_noise()) dense.factor([&](int i) INLINED { return !is_observed(i); }, given);
  }

  JMMSE_INLINE void load_data(Group& group, bool with_mean) {
    if (with_mean) group.load(kPriorMean, mean);
    group.load(kY, y);
    group.wait();
  }

  // Whether that is the first fault of the data. It loads y again.
  JMMSE_INLINE Mask has_nan_in_y(Group& group) {
    load_data(group, false);
    auto is_number = [&](int i) INLINED { return (!is_observed(i)) | (magnitude(y(i)) >= 0); };
    return is_all_finite(mean) & !team_all(shape.m, is_number);
  }

  // X = 0 in the rows that are not observed.
  JMMSE_INLINE void drop_missing(Matrix<Scalar> X) const {
    fill(X, [&](int i, int j) INLINED { return keep(is_observed(i), X(i, j)); });
  }

 private:
  JMMSE_INLINE void load_prior_matrix(Group& group) {
    if (!shape.has(kMap)) return group.load(kPrior, prior_matrix());
    group.load(kPrior, unmapped);
    group.load(kMap, map);
    group.load(kAdded, added);
    group.wait();
    multiply(shape.n, map.cols, unmapped.cols, map, unmapped, into(prior));
    fill(prior.columns(unmapped.cols, added.cols), added);
  }
};
