// A prior as n independent observations, Z(θ - μ) ~ N(0, diag(sd²)). See innovations.py.
#pragma once

constexpr Float kRankRoundings = 32;

// Gram-Schmidt on the rows of Y, with the same row operations on Z. Column j of `shares` is what step j
// took from each later row. Either of those two may have no columns.
class Orthogonalizer {
 public:
  JMMSE_INLINE Orthogonalizer(int n, int max_cols, Arena& arena)
      : row(arena.take(max_cols)),
        z_row(arena.take(n)),
        again(arena.take(n)),
        spread(arena.take<Real>(n)),
        left(arena.take<Real>(n)),
        score(arena.take<Real>(n)),
        inverse(arena.take<Real>(n)) {}

  JMMSE_OUTLINE void run(Matrix<Scalar> Y, Matrix<Scalar> Z, Matrix<Scalar> shares, Matrix<Real> sd, bool pivoting) {
    int n = Y.rows, r = Y.cols;
    auto norm_of = [&](int i) INLINED { return square_root(sum(0, r, [&](int c) INLINED { return abs2(Y(i, c)); })); };
    each(0, n, [&](int i) INLINED {
      spread(i) = norm_of(i);
      sd(i) = inverse(i) = 0;
      left(i) = 1;
    });
    for (int j = 0; j < n; ++j) {
      Real p = j;
      if (pivoting) {
        each(0, n,
             [&](int i) INLINED { score(i) = select(left(i) != 0, ratio_or_zero(norm_of(i), spread(i)), Real(-1)); });
        p = choose(0, n, score).index;
      }
      int first = pivoting ? 0 : j, done = pivoting ? n : j, end = pivoting ? n : j + 1;
      each(0, r, [&](int c) INLINED { row(c) = pick(p, first, end, [&](int i) INLINED { return Y(i, c); }); });
      each(0, Z.cols, [&](int c) INLINED { z_row(c) = pick(p, first, end, [&](int i) INLINED { return Z(i, c); }); });

      // Projecting a second time keeps a short row accurate beside long ones.
      each(0, done, [&](int i) INLINED {
        again(i) = sum(0, r, [&](int c) INLINED { return row(c) * (conj(Y(i, c)) * inverse(i)); }) * inverse(i);
      });
      each(0, r,
           [&](int c) INLINED { row(c) = row(c) - sum(0, done, [&](int i) INLINED { return again(i) * Y(i, c); }); });
      each(0, Z.cols, [&](int c) INLINED {
        z_row(c) = z_row(c) - sum(0, done, [&](int i) INLINED { return again(i) * Z(i, c); });
      });

      Real norm = square_root(sum(0, r, [&](int c) INLINED { return abs2(row(c)); }));
      norm = keep(!(norm <= 16 * n * kRoundoff * kRoundoff * pick(p, first, end, spread)), norm);
      Real scale = ratio_or_zero(1, norm);
      each(first, n, [&](int i) INLINED {
        Mask chosen = p == Real(i), later = (left(i) != 0) & !chosen;
        Scalar share = keep(later, sum(0, r, [&](int c) INLINED { return Y(i, c) * (conj(row(c)) * scale); }));
        Scalar slope = share * scale;
        if (shares.cols) shares(i, j) = share;
        loop(0, r, [&](int c) INLINED { Y(i, c) = select(chosen, keep(norm != 0, row(c)), Y(i, c) - slope * row(c)); });
        loop(0, Z.cols, [&](int c) INLINED { Z(i, c) = select(chosen, z_row(c), Z(i, c) - slope * z_row(c)); });
        sd(i) = select(chosen, norm, sd(i));
        inverse(i) = select(chosen, scale, inverse(i));
        left(i) = keep(later, Real(1));
      });
    }
  }

  Matrix<Scalar> row, z_row, again;
  Matrix<Real> spread, left, score, inverse;
};

class Innovations {
 public:
  JMMSE_INLINE Innovations(Shape shape, Arena& arena)
      : Z(arena.take(shape.n, shape.n)),
        sd(arena.take<Real>(shape.n)),
        spread(arena.take<Real>(shape.n)),
        work(shape.n, shape.prior_cols > shape.n ? shape.prior_cols : shape.n, arena),
        n(shape.n) {}

  // A prior given as a factor L is left as Z L.
  JMMSE_INLINE void run(const Inputs& in) {
    Form form = in.shape.prior_form;
    Matrix<Scalar> P = in.prior_matrix();
    fill(Z, [&](int i, int j) INLINED { return identity(i, j); });
    each(0, n, [&](int j) INLINED { spread(j) = keep(in.is_flat(j), infinity()); });
    auto flat = [&](int j) INLINED { return spread(j) == infinity(); };
    hidden = 0;
    if (form == kDiagonal) {
      each(0, n, [&](int j) INLINED { sd(j) = work.spread(j) = square_root(in.prior_variance(j)); });
      valid = all_of(0, n, [&](int j) INLINED { return sd(j) >= 0; });
    } else if (form == kDense) {
      valid = symmetrize(P, flat, work.spread, work.score, P);
      mirror(P);
      valid = valid & is_all_finite(P);
      valid = valid & eliminate(P);
      hidden = square_root(Real(null_pivot()));
    } else {
      if (form == kTriangular) fill(P, [&](int i, int j) INLINED { return select(flat(i), identity(i, j), P(i, j)); });
      valid = is_all_finite(P);
      work.run(P, Z, {Z.data, n, 0, 0}, sd, true);
    }
    each(0, n, [&](int j) INLINED {
      sd(j) = select(flat(j), infinity(), sd(j));
      spread(j) = select(flat(j), infinity(), work.spread(j));
    });
  }

  // The prior variance of row i of H: not finite if that has a flat coordinate. Call it before `run`.
  JMMSE_INLINE Real variance_of_row(const Inputs& in, int i) const {
    Matrix<Scalar> P = in.prior_matrix();
    return sum(0, P.cols, [&](int c) INLINED {
      Scalar HP = sum(0, n, [&](int j) INLINED { return keep(magnitude(in.H(i, j)) != 0, in.H(i, j) * P(j, c)); });
      return in.shape.prior_form == kDense ? keep(magnitude(in.H(i, c)) != 0, real(HP * conj(in.H(i, c)))) : abs2(HP);
    });
  }

  // Whether the prior is singular and that `variance` no more than rounding. Z cannot tell.
  JMMSE_INLINE Mask is_certain(const Inputs& in, int i, Real variance) const {
    Real size = sum(0, n, [&](int j) INLINED { return keep(is_finite(spread(j)), magnitude(in.H(i, j)) * spread(j)); });
    Float share =
        in.shape.prior_form == kDense ? null_pivot() : kRankRoundings * kRoundoff * kRankRoundings * kRoundoff;
    return (!all_of(0, n, [&](int j) INLINED { return sd(j) != 0; })) & is_finite(variance) &
           (variance < size * size * share);
  }

  // The largest sd that rounding could have hidden in a row with sd = 0.
  JMMSE_INLINE Real play(int j) const { return keep(is_finite(spread(j)), spread(j) * hidden); }

  Matrix<Scalar> Z;
  Matrix<Real> sd, spread;
  Mask valid;
  Orthogonalizer work;

 private:
  JMMSE_INLINE Float null_pivot() const { return (2 + n) * kRoundoff; }

  // Semidefinite Cholesky elimination, taking first the coordinate that is least explained.
  JMMSE_INLINE Mask eliminate(Matrix<Scalar> S) {
    Matrix<Scalar> row = work.row, z_row = work.z_row;
    Matrix<Real> left = work.left, inverse_variance = work.inverse;
    each(0, n, [&](int i) INLINED {
      left(i) = 1;
      sd(i) = 0;
      inverse_variance(i) = ratio_or_zero(1, real(S(i, i)));
    });
    Mask semidefinite = everywhere(true);
    for (int j = 0; j < n; ++j) {
      Choice p = choose(
          0, n, [&](int i) INLINED { return select(left(i) != 0, real(S(i, i)) * inverse_variance(i), -infinity()); });
      pick_row(p.index, S, row);
      pick_row(p.index, Z, z_row);
      Mask alive = p.score > null_pivot();
      Real pivot = real(pick(p.index, 0, n, row)), inverse = 1 / pivot, root = square_root(pivot);
      if (any(!alive)) {  // what remains of an indefinite matrix is not small
        Real allowed = pick(p.index, 0, n, work.spread) * kSqrtRoundoff;
        semidefinite = semidefinite & (alive | all_of(0, n, [&](int c) INLINED {
                                         return (left(c) == 0) | (magnitude(row(c)) <= allowed * work.spread(c));
                                       }));
      }
      each(0, n, [&](int i) INLINED {
        Mask chosen = p.index == Real(i), later = (left(i) != 0) & !chosen;
        Scalar slope = keep(later & alive, conj(row(i)) * inverse);
        loop(0, n, [&](int c) INLINED {
          S(i, c) = S(i, c) - slope * row(c);
          Z(i, c) = Z(i, c) - slope * z_row(c);
        });
        sd(i) = select(chosen & alive, root, sd(i));
        left(i) = keep(later, Real(1));
      });
    }
    return semidefinite;
  }

  const int n;
  Real hidden;
};
