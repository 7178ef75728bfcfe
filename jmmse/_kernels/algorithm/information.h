// The factor and apply stages of the fast path, in the information form. See information.py.
#pragma once

JMMSE_INLINE auto reversed(Matrix<Scalar> a) {
  return [a](int i, int j) INLINED -> Scalar& { return a(a.rows - 1 - i, a.cols - 1 - j); };
}

// M = AᴴA + penalty = (T Tᴴ)⁻¹. It is factored from its last row, which makes T lower triangular, and the
// posterior's factor L T too. G is that Cholesky factor, in reversed order.
class Information {
 public:
  JMMSE_INLINE Information(const Whitened& model, Arena& arena)
      : n(model.n),
        m(model.m),
        shape(model.in.shape),
        H(model.in.H),
        L(model.L),
        b(model.in.y),
        penalty(model.penalty) {
    A = shape.shared ? arena.take(m, n) : H;  // H is needed again only for further data
    M = arena.take_private(n, n);
    z = arena.take_private(n);
    step = arena.take_private(n);
    information = arena.take_private<Real>(n);
    scale = arena.take_private<Real>(n);
    shrinkage = arena.take_private<Real>(n);
  }

  JMMSE_INLINE static constexpr int private_size(int n) { return (n * n + 2 * n) * (1 + JMMSE_COMPLEX) + 3 * n; }

  JMMSE_INLINE void factor() {
    if (shape.prior_form == kDiagonal) {
      fill(A, [&](int i, int j) INLINED { return H(i, j) * real(L(j, j)); });
    } else {
      // Left to right, so that A can take the place of H.
      each(0, tiles(m, kRowTile), [&](int i) INLINED {
        loop(0, tiles(n, kTile),
             [&](int j) INLINED { tile<kRowTile, kTile>(i * kRowTile, j * kTile, m, n, j * kTile, n, H, L, into(A)); });
      });
    }
    each(0, n, [&](int i) INLINED { loop(i, n, [&](int j) INLINED { M(i, j) = Scalar(0); }); });
    add_gram(m, n, [&](int i, int j) INLINED { return A(i, n - 1 - j); }, reversed(M));
    each(0, n, [&](int j) INLINED {
      information(j) = real(M(j, j));
      M(j, j) = Scalar(information(j) + penalty(j));
    });
    cholesky(n, reversed(M), scale, 0);
    log_sd = -team_log_product(n, scale);
  }

  // Sets z and returns χ². b becomes the residual b - Az if that is wanted. One step of refinement follows the solve,
  // except where the signal |b|² is under `quiet` times what it leaves: then |b|² - |Tᴴ Aᴴb|² keeps its digits.
  JMMSE_INLINE Real update(Real signal, bool residual_wanted, Real quiet) {
    each(0, n, [&](int j) INLINED { z(j) = Scalar(0); });
    Real first_chi2 = signal - newton_step();
    take_step(everywhere(true));
    Mask settled = signal <= quiet * first_chi2;
    if (!residual_wanted && !any(!settled)) return first_chi2;
    Real chi2 = subtract_step() + team_sum(n, [&](int j) INLINED { return abs2(z(j)) * penalty(j); });
    chi2 = chi2 - newton_step();
    take_step(!settled);
    if (residual_wanted) subtract_step();
    return select(settled, first_chi2, larger(0, chi2));  // NaN stays
  }

  // X = X T, for a lower triangular X if `lower`.
  JMMSE_INLINE void times_T(Matrix<Scalar> X, bool lower) const {
    divide_by_adjoint(X.rows, n, lower, reversed(X), reversed(M), scale);
  }

  // Makes the prior's factor L the posterior's, L T. Where the data barely shrink a column, this subtracts that little
  // from it. To multiply by a T_jj next to 1 would round the same way in every update of a long chain.
  JMMSE_INLINE void update_factor() {
    each(0, n, [&](int j) INLINED {
      Real pivot = real(M(j, j));
      shrinkage(j) = select(information(j) < penalty(j), pivot_less_one(j) / (pivot * (1 + pivot)), Real(1));
    });
    substitute_columns(n, n, true, reversed(L), reversed(M), [&](int j, Scalar entry, Scalar known) INLINED {
      Real share = shrinkage(n - 1 - j);
      return select(share < 1, entry - (known * scale(j) + entry * share), (entry - known) * scale(j));
    });
  }

  // 1 / T_jj² less the penalty, without the subtraction that would lose it when the data are weak.
  JMMSE_INLINE Real pivot_less_one(int j) const {
    return information(j) - sum(j + 1, n, [&](int c) INLINED { return abs2(M(j, c)); });
  }

  JMMSE_INLINE Real T_diagonal(int j) const { return scale(n - 1 - j); }

  const int n, m;
  Matrix<Scalar> A, z;
  Matrix<Real> information;  // the diagonal of AᴴA
  Real log_sd;               // half the log determinant of M

 private:
  // Sets `step` to M⁻¹ times the gradient at z, where b is the residual. Returns by how much it lowers χ².
  JMMSE_INLINE Real newton_step() {
    auto backwards = [&](int j) INLINED -> Scalar& { return step(n - 1 - j); };
    auto G = reversed(M);
    each(0, n, [&](int j) INLINED { step(j) = z(j) * -penalty(j); });
    add_adjoint_product(A, b, step);
    solve_lower(n, G, scale, backwards);
    Real gain = team_sum(n, [&](int j) INLINED { return abs2(step(j)); });
    solve_adjoint(n, G, scale, backwards);
    return gain;
  }

  JMMSE_INLINE void take_step(Mask where) {
    each(0, n, [&](int j) INLINED { z(j) = z(j) + (step(j) = keep(where, step(j))); });
  }

  // b -= A step. Returns |b|².
  JMMSE_INLINE Real subtract_step() {
    Real total = 0;
    in_blocks(m, [&](int begin, int end) INLINED {
      Real part = 0;
      multiply_vector(begin, end, 0, n, A, step,
                      [&](int i, Scalar value) INLINED { part = part + abs2(b(i) = b(i) - value); });
      total = total + over_team(part);
    });
    return total;
  }

  // Views of the model: see paths.h.
  const Shape shape;
  Matrix<Scalar> H, L, b;
  Matrix<Real> penalty;

  Matrix<Scalar> M, step;
  Matrix<Real> scale, shrinkage;
};
