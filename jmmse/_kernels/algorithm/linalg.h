// Products, Cholesky factors and triangular solves. A matrix is anything that takes (i, j).
#pragma once

// out(i, j, Σ a(i, k) b(k, j)) for k in [begin, end), on the R x C entries from (top, left) that
// lie within rows x cols. The sums stay in registers, and `out` runs when all are done.
template <int R, int C, class A, class B, class Out>
JMMSE_INLINE void tile(int top, int left, int rows, int cols, int begin, int end, A a, B b, Out out) {
  Scalar sums[R][C];
  unrolled<R * C>([&](int e) INLINED { sums[e / C][e % C] = Scalar(0); });
  loop(begin, end, [&](int k) INLINED {
    unrolled<R * C>([&](int e) INLINED {
      add_product(sums[e / C][e % C], a(smaller(top + e / C, rows - 1), k), b(k, smaller(left + e % C, cols - 1)));
    });
  });
  unrolled<R * C>([&](int e) INLINED {
    if (top + e / C < rows && left + e % C < cols) out(top + e / C, left + e % C, sums[e / C][e % C]);
  });
}

JMMSE_INLINE int tiles(int count, int size) { return (count + size - 1) / size; }

// The product of a (rows x inner) and b (inner x cols).
template <class A, class B, class Out>
JMMSE_INLINE void multiply(int rows, int inner, int cols, A a, B b, Out out) {
  each_pair(tiles(rows, kTile), tiles(cols, kTile),
            [&](int i, int j) INLINED { tile<kTile, kTile>(i * kTile, j * kTile, rows, cols, 0, inner, a, b, out); });
}

// The lower triangle of a product of size n. With a `triangular` left factor, known zeros are skipped.
template <class A, class B, class Out>
JMMSE_INLINE void multiply_lower(int n, int begin, int end, bool triangular, A a, B b, Out out) {
  each_lower_pair(tiles(n, kTile), [&](int i, int j) INLINED {
    tile<kTile, kTile>(i * kTile, j * kTile, n, n, begin, triangular ? smaller((j + 1) * kTile, end) : end, a, b,
                       [&](int row, int col, Scalar value) INLINED {
                         if (col <= row) out(row, col, value);
                       });
  });
}

// out(i, Σ a(i, k) x(k)) for i in [top, rows) and k in [begin, end).
template <class A, class X, class Out>
JMMSE_INLINE void multiply_vector(int top, int rows, int begin, int end, A a, X x, Out out) {
  each(0, tiles(rows - top, kStrip), [&](int i) INLINED {
    tile<kStrip, 1>(
        top + i * kStrip, 0, rows, 1, begin, end, a, [&](int k, int) INLINED { return x(k); },
        [&](int row, int, Scalar value) INLINED { out(row, value); });
  });
}

// total += Aᴴ x.
template <class X>
JMMSE_INLINE void add_adjoint_product(Matrix<Scalar> A, X x, Matrix<Scalar> total) {
  in_blocks(A.rows, [&](int begin, int end) INLINED {
    multiply_vector(0, A.cols, begin, end, adjoint(A), x,
                    [&](int j, Scalar value) INLINED { total(j) = total(j) + value; });
  });
}

// The lower triangle of `total` += AᴴA.
template <class A, class Total>
JMMSE_INLINE void add_gram(int rows, int n, A a, Total total) {
  in_blocks(rows, [&](int begin, int end) INLINED {
    multiply_lower(n, begin, end, false, adjoint(a), a,
                   [&](int i, int j, Scalar value) INLINED { total(i, j) = total(i, j) + value; });
  });
}

// C = F Fᴴ, exactly Hermitian.
JMMSE_INLINE void multiply_out(Matrix<Scalar> F, bool triangular, Matrix<Scalar> C) {
  multiply_lower(F.rows, 0, F.cols, triangular, F, adjoint(F), [&](int i, int j, Scalar value) INLINED {
    C(j, i) = conj(value);
    C(i, j) = i == j ? Scalar(real(value)) : value;
  });
}

// Overwrites the lower triangle of G with its Cholesky factor, and sets 1 / G_jj. Returns whether
// each pivot kept more than `share` of its diagonal entry.
template <class G>
JMMSE_INLINE Mask cholesky(int n, G g, Matrix<Real> scale, Float share) {
  Mask definite = everywhere(true);
  loop(0, tiles(n, kPanel), [&](int panel) INLINED {
    int left = panel * kPanel;
    auto at = [&](int c) INLINED { return smaller(left + c, n - 1); };
    Real before[kPanel], inverse[kPanel] = {};
    unrolled<kPanel>([&](int c) INLINED { before[c] = real(g(at(c), at(c))); });
    each(0, tiles(n - left, kStrip), [&](int strip) INLINED {
      tile<kStrip, kPanel>(left + strip * kStrip, left, n, n, 0, left, g, adjoint(g),
                           [&](int i, int j, Scalar value) INLINED {
                             if (j <= i) g(i, j) = g(i, j) - value;
                           });
    });

    // Every thread factors the panel's top square for itself, which saves a wait for each column.
    Scalar square[kPanel][kPanel] = {};
    auto divide_row = [&](int i, int count, Scalar* row) INLINED {
      unrolled<kPanel>([&](int c) INLINED {
        if (c >= count) return;
        row[c] = g(i, at(c));
        unrolled<kPanel>([&](int k) INLINED {
          if (k < c) row[c] = row[c] - row[k] * conj(square[c][k]);
        });
        row[c] = row[c] * inverse[c];
      });
    };
    unrolled<kPanel>([&](int r) INLINED {
      divide_row(at(r), r, square[r]);
      Real pivot = real(g(at(r), at(r)));
      unrolled<kPanel>([&](int k) INLINED {
        if (k < r) pivot = pivot - abs2(square[r][k]);
      });
      inverse[r] = inverse_square_root(pivot);
      if (left + r < n) definite = definite & (pivot > share * before[r]);
      square[r][r] = Scalar(square_root(pivot));
    });
    each(left, n, [&](int i) INLINED {
      Scalar row[kPanel];
      divide_row(i, kPanel, row);
      unrolled<kPanel>([&](int c) INLINED {
        if (left + c <= i) g(i, left + c) = i == left + c ? square[c][c] : row[c];
        if (left + c == i) scale(i) = inverse[c];
      });
    });
  });
  return definite;
}

// x = G⁻¹ x, for lower triangular G with scale = 1 / G_jj.
template <class G, class X>
JMMSE_INLINE void solve_lower(int n, G g, Matrix<Real> scale, X x) {
  loop(0, n, [&](int j) INLINED {
    Scalar solved = x(j) * scale(j);
    each(j, n, [&](int i) INLINED { x(i) = i == j ? solved : x(i) - g(i, j) * solved; });
  });
}

// x = G⁻ᴴ x.
template <class G, class X>
JMMSE_INLINE void solve_adjoint(int n, G g, Matrix<Real> scale, X x) {
  loop(0, n, [&](int count) INLINED {
    int j = n - 1 - count;
    Scalar solved = x(j) * scale(j);
    each(0, j + 1, [&](int i) INLINED { x(i) = i == j ? solved : x(i) - conj(g(j, i)) * solved; });
  });
}

// X = X G⁻ᴴ. If X is `upper` triangular, its stored zeros are skipped. Each entry of column j becomes
// divide(j, entry, known), which is (entry - known) / G_jj.
template <class X, class G, class Divide>
JMMSE_INLINE void substitute_columns(int rows, int n, bool upper, X x, G g, Divide divide) {
  each(0, tiles(rows, kStrip), [&](int strip) INLINED {
    // A team starts together, so that it reads one entry of G at a time.
    int top = strip * kStrip, first = upper ? top - top % (kTeam * kStrip) : 0;
    loop(0, tiles(n - first, kPanel), [&](int panel) INLINED {
      int left = first + panel * kPanel;
      tile<kStrip, kPanel>(top, left, rows, n, first, left, x, adjoint(g), [&](int i, int j, Scalar known) INLINED {
        loop(0, j - left, [&](int k) INLINED { add_product(known, x(i, left + k), conj(g(j, left + k))); });
        x(i, j) = divide(j, x(i, j), known);
      });
    });
  });
}

// The same, given scale = 1 / G_jj.
template <class X, class G>
JMMSE_INLINE void divide_by_adjoint(int rows, int n, bool upper, X x, G g, Matrix<Real> scale) {
  substitute_columns(rows, n, upper, x, g,
                     [&](int j, Scalar entry, Scalar known) INLINED { return (entry - known) * scale(j); });
}

// X = G⁻¹ X, for the columns of X side by side.
template <class G>
JMMSE_INLINE void solve_lower_columns(G g, Matrix<Real> scale, Matrix<Scalar> X) {
  if (X.cols == 1) return solve_lower(X.rows, g, scale, X);
  divide_by_adjoint(
      X.cols, X.rows, false, [&](int j, int i) INLINED -> Scalar& { return X(i, j); },
      [&](int i, int k) INLINED { return conj(g(i, k)); }, scale);
}

// U = L⁻ᴴ for lower triangular L, whose diagonal may have any phase. `scale` is left holding 1 / |L_jj|².
JMMSE_INLINE void solve_for_identity(Matrix<Scalar> L, Matrix<Real> scale, Matrix<Scalar> U) {
  each(0, L.rows, [&](int j) INLINED { scale(j) = 1 / abs2(L(j, j)); });
  fill(U, [&](int i, int j) INLINED { return identity(i, j); });
  substitute_columns(L.rows, L.rows, true, U, L,
                     [&](int j, Scalar entry, Scalar known) INLINED { return (entry - known) * (L(j, j) * scale(j)); });
}

// Whether each pivot of a lower triangular factor is over `share` of the largest variance. See inputs.py.
JMMSE_INLINE Mask is_regular(Matrix<Scalar> F, Float share) {
  Real floor = largest(0, F.rows, [&](int i) INLINED { return row_square(F.columns(0, i + 1), i); }) * share;
  return team_all(F.rows, [&](int i) INLINED { return abs2(F(i, i)) > floor; });
}
