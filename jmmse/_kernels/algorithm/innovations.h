// A prior as n independent observations, Z(θ - μ) ~ N(0, diag(sd²)). See innovations.py.
#pragma once

class Innovations {
 public:
  JMMSE_INLINE Innovations(Shape shape, Arena& arena) : n(shape.n) {
    Z = arena.take(n, n);
    root = arena.take(shape.prior_form == kDiagonal ? 0 : n, shape.prior_cols);
    sd = arena.take<Real>(n);
    spread = arena.take<Real>(n);
    unresolved_sd = arena.take<Real>(n);
    flat = arena.take<Real>(n);
    left = arena.take<Real>(n);
    size = arena.take<Real>(n);
    covariances = arena.take(n);
    pivot_Z = arena.take(n);
  }

  // Leaves the prior in `in` with variance 1 on its flat coordinates, and Hermitian if it is dense. Slopes stay.
  JMMSE_INLINE void find(const Inputs& in, Orthogonalizer& orthogonalizer) {
    Form form = in.shape.prior_form;
    Matrix<Scalar> P = in.prior_matrix();
    is_slanted = in.is_slanted();
    fill(Z, [&](int i, int j) INLINED { return identity(i, j); });
    each(0, n, [&](int j) INLINED {
      flat(j) = keep(in.is_flat(j), Real(1));
      unresolved_sd(j) = 0;
    });
    if (form == kDiagonal) {
      each(0, n, [&](int j) INLINED { sd(j) = spread(j) = square_root(in.prior_variance(j)); });
      valid = all_of(0, n, [&](int j) INLINED { return sd(j) >= 0; });
    } else if (form == kDense) {
      valid = symmetrize(P, [&](int j) INLINED { return is_flat(j); }, spread, P);
      mirror(P);
      valid = valid & is_all_finite(P);
      valid = valid & decorrelate(P, in.given);
    } else {
      if (form == kTriangular) {
        fill(P, [&](int i, int j) INLINED { return j > i ? Scalar(0) : select(is_flat(i), identity(i, j), P(i, j)); });
      }
      valid = is_all_finite(P);
      fill(root, [&](int i, int j)
                     INLINED { return form == kTriangular ? select(is_flat(j), identity(i, j), P(i, j)) : P(i, j); });
      each(0, n, [&](int j) INLINED { spread(j) = square_root(row_square(root, j)); });
      // Values are right in each coordinate's own unit. Derivatives are in that of the largest, as tangents are.
      auto order = in.shape.is_reverse() ? Orthogonalizer::kLongestFirst : Orthogonalizer::kLeastExplainedFirst;
      orthogonalizer.run(root, order, sd, Z, Z.columns(0, 0));
      if (any(is_slanted)) subtract_slopes(P);
    }
    each(0, n, [&](int j) INLINED {
      sd(j) = select(is_flat(j), infinity(), sd(j));
      spread(j) = keep(!is_flat(j), spread(j));
    });
  }

  JMMSE_INLINE Mask is_flat(int j) const { return flat(j) != 0; }

  // Σ |row_j| spread_j: how large the terms of a row are across the prior.
  JMMSE_INLINE Real size_of(Matrix<Scalar> rows, int i) const {
    return sum(0, n, [&](int j) INLINED { return magnitude(rows(i, j)) * spread(j); });
  }

  // Whether a singular prior leaves row i of H no variance beyond rounding.
  JMMSE_INLINE Mask is_certain(const Inputs& in, int i) const {
    if (in.shape.prior_form == kDiagonal) return everywhere(false);
    Matrix<Scalar> P = in.prior_matrix();
    bool is_dense = in.shape.prior_form == kDense;
    Mask bounded = everywhere(true);
    Real variance = sum(0, P.cols, [&](int c) INLINED {
      Scalar HP = sum(0, n, [&](int j) INLINED { return in.H(i, j) * P(j, c); });
      if (in.shape.prior_form != kFactor) bounded = bounded & ((magnitude(HP) == 0) | !is_flat(c));
      return is_dense ? real(HP * conj(in.H(i, c))) : abs2(HP);
    });
    Float rounding = kRankRoundings * in.given.roundoff;
    Mask singular = !all_of(0, n, [&](int j) INLINED { return sd(j) != 0; });
    return bounded & singular & (variance < abs2(size_of(in.H, i)) * (is_dense ? rounding : rounding * rounding));
  }

  // For a dense prior, the covariance that it gives the null rows, which is taken as 0.
  JMMSE_INLINE Matrix<Scalar> dropped() const { return root; }

  Matrix<Scalar> Z;
  Matrix<Scalar> root;  // Z L, for a prior given as a factor L
  Matrix<Real> sd, unresolved_sd;
  Matrix<Real> spread;  // the prior standard deviation of each coordinate, and 0 where it is flat
  Mask valid, is_slanted;

 private:
  // Z = Z (I - S), so that no row of finite variance sees a flat direction.
  JMMSE_INLINE void subtract_slopes(Matrix<Scalar> P) {
    each(0, n, [&](int i) INLINED {
      loop(0, n, [&](int j) INLINED {
        Scalar seen = sum(j + 1, n, [&](int k) INLINED { return Z(i, k) * P(k, j); });
        Z(i, j) = Z(i, j) - keep(is_flat(j), seen);
      });
    });
  }

  // Cholesky elimination, taking first the coordinate that is least explained. Returns whether P is semidefinite.
  JMMSE_INLINE Mask decorrelate(Matrix<Scalar> P, Given given) {
    Matrix<Scalar> remainder = root;  // the covariance of the rows of Z that are left
    fill(remainder, P);
    each(0, n, [&](int i) INLINED {
      left(i) = 1;
      sd(i) = 0;
    });
    Mask has_rank = everywhere(true);
    for (int j = 0; j < n; ++j) {
      Real chosen = choose(0, n, [&](int i) INLINED {
                      return select(left(i) != 0, ratio_or_zero(real(remainder(i, i)), abs2(spread(i))), -infinity());
                    }).index;
      pick_row(chosen, remainder, covariances);
      pick_row(chosen, Z, pivot_Z);
      Real variance = real(pick(chosen, 0, n, covariances));
      Real likely_rounding = sum(0, n, [&](int c) INLINED { return abs2(pivot_Z(c) * spread(c)); }) * given.roundoff;
      has_rank = has_rank & (variance > 2 * kRankRoundings * likely_rounding);
      if (!any(has_rank)) break;
      each(0, n, [&](int i) INLINED {
        Mask is_chosen = (chosen == Real(i)) & has_rank, later = (left(i) != 0) & !is_chosen;
        Scalar slope = keep(later & has_rank, conj(covariances(i)) * (1 / variance));
        loop(0, n, [&](int c) INLINED {
          remainder(i, c) = remainder(i, c) - slope * covariances(c);
          Z(i, c) = Z(i, c) - slope * pivot_Z(c);
        });
        sd(i) = select(is_chosen, square_root(variance), sd(i));
        left(i) = keep(later, Real(1));
      });
    }
    return drop_remainder(remainder, given);
  }

  // What remains between the null rows is dropped. If P is semidefinite but for rounding, it is small.
  JMMSE_INLINE Mask drop_remainder(Matrix<Scalar> remainder, Given given) {
    each(0, n, [&](int i) INLINED { size(i) = size_of(Z, i); });
    Float residue = given.headroom() > 1 ? kArithmeticRoundings * kRoundoff : 0;
    Mask semidefinite = team_all(n, [&](int i) INLINED {
      auto dropped = [&](int c) INLINED { return keep(left(i) * left(c) != 0, magnitude(remainder(i, c))); };
      Real share = largest(0, n, [&](int c) INLINED { return ratio_or_zero(dropped(c), size(i) * size(c)); });
      unresolved_sd(i) = keep(share > residue, square_root(share + given.roundoff) * size(i));
      return all_of(0, n, [&](int c) INLINED { return dropped(c) <= spread(i) * spread(c) * given.sqrt_roundoff; });
    });
    fill(remainder, [&](int i, int c)
                        INLINED { return keep((unresolved_sd(i) != 0) & (unresolved_sd(c) != 0), remainder(i, c)); });
    return semidefinite;
  }

  const int n;
  Matrix<Real> flat, left, size;
  Matrix<Scalar> covariances, pivot_Z;  // the pivot's rows of the remainder and of Z
};
