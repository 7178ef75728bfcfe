// One step's transition and its products, each of which is sparse or dense as the matrix is.
#pragma once

struct Transition {
  Columns A, rounding;  // the second is how far each entry may be off
  Nonzeros nonzeros;
  Real &is_rounded, &fault;  // the first is 0 if all the entries are whole numbers

  JMMSE_INLINE Transition(const Shape& s, Arena& a)
      : A(a.take_columns(s.n, s.n)),
        rounding(a.take_columns(s.n, s.n)),
        nonzeros(a, s.n),
        is_rounded(a.take_one<Real>()),
        fault(a.take_one<Real>()) {}

  // moved = A x.
  JMMSE_INLINE void move(Columns x, Columns moved) const { times(A, x, moved); }

  // How far the rounding of A moves a state whose coordinates have these sizes.
  JMMSE_INLINE void bound_rounding(Columns sizes, Columns error) const { times(rounding, sizes, error); }

  // moved = A L, for a lower triangular L. With kTidy, sums lose their residue.
  template <bool kTidy>
  JMMSE_INLINE void move_factor(Columns L, Columns flat, Columns moved, Columns spare, Tolerance tolerance) const {
    if (!nonzeros.are_few()) return multiply<kRightLower, kTidy>(A, L, moved, tolerance, flat);
    nonzeros.multiply<kRightLower>(A, L, moved);
    if (!kTidy) return;
    nonzeros.multiply<kRightLower>(magnitudes(A), magnitudes(L), spare);
    fill(moved,
         [&](int i, int j) INLINED { return without_residue(moved(i, j), spare(i, j), tolerance.of(flat(j) != 0)); });
  }

  // The variances of A x, were the coordinates of x independent.
  JMMSE_INLINE void move_variances(Columns variances, Columns moved) const {
    auto squares = [&](int i, int k) INLINED { return abs2(A(i, k)); };
    if (nonzeros.are_few()) return nonzeros.multiply(squares, variances, moved);
    fill(moved, [&](int i, int)
                    INLINED { return sum(0, A.cols, [&](int k) INLINED { return squares(i, k) * variances(k); }); });
  }

  // r = Aᵀr.
  JMMSE_INLINE void pull_back_slope(Columns r, Columns spare) const {
    nonzeros.are_few() ? nonzeros.multiply_transposed(A, r, spare) : fill(spare, inner(A, r));
    fill(r, spare);
  }

  // N = AᵀN A, for symmetric N.
  JMMSE_INLINE void pull_back_curvature(Columns N, Columns spare, Columns other_spare) const {
    if (nonzeros.are_few()) {
      nonzeros.multiply_transposed(A, N, spare);
      nonzeros.multiply_transposed(A, transposed(spare), N);
    } else {
      multiply(N, A, spare);
      fill(other_spare, transposed(spare));
      multiply(other_spare, A, N);
    }
    // Rounding leaves it a little asymmetric, which the recursion would not damp.
    for (int j = 0; j < N.cols; ++j) {
      for (int i = 0; i < j; ++i) N(i, j) = N(j, i);
    }
  }

  // T = T A. `spare` has the shape of T.
  JMMSE_INLINE void pull_back_root(Columns T, Columns spare) const {
    nonzeros.are_few() ? nonzeros.multiply_on_right(T, A, spare) : multiply(T, A, spare);
    fill(T, spare);
  }

 private:
  JMMSE_INLINE void times(Columns left, Columns right, Columns product) const {
    nonzeros.are_few() ? nonzeros.multiply(left, right, product) : multiply(left, right, product);
  }
};
