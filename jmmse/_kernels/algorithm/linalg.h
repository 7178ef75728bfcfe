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

// into += Aᴴ x.
template <class X>
JMMSE_INLINE void add_adjoint_product(Matrix<Scalar> A, X x, Matrix<Scalar> into) {
  in_blocks(A.rows, [&](int begin, int end) INLINED {
    multiply_vector(0, A.cols, begin, end, adjoint(A), x,
                    [&](int j, Scalar value) INLINED { into(j) = into(j) + value; });
  });
}

// The lower triangle of `into` += AᴴA.
template <class A, class Into>
JMMSE_INLINE void add_gram(int rows, int n, A a, Into into) {
  in_blocks(rows, [&](int begin, int end) INLINED {
    multiply_lower(n, begin, end, false, adjoint(a), a,
                   [&](int i, int j, Scalar value) INLINED { into(i, j) = into(i, j) + value; });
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
  loop(0, n, [&](int j) INLINED {
    Real before = real(g(j, j));
    multiply_vector(
        j, n, 0, j, g, [&](int k) INLINED { return conj(g(j, k)); },
        [&](int i, Scalar value) INLINED { g(i, j) = g(i, j) - value; });
    Real pivot = real(g(j, j)), root = square_root(pivot), inverse = 1 / root;
    definite = definite & (pivot > share * before);
    each(j, n, [&](int i) INLINED {
      g(i, j) = i == j ? Scalar(root) : g(i, j) * inverse;
      if (i == j) scale(j) = inverse;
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

// X = X G⁻ᴴ. If X is `upper` triangular, its stored zeros are skipped.
template <class X, class G>
JMMSE_INLINE void divide_by_adjoint(int rows, int n, bool upper, X x, G g, Matrix<Real> scale) {
  each(0, tiles(rows, kStrip), [&](int strip) INLINED {
    int top = strip * kStrip, first = upper ? top : 0;
    loop(first, n, [&](int j) INLINED {
      tile<kStrip, 1>(top, j, rows, n, first, j, x, adjoint(g),
                      [&](int i, int, Scalar value) INLINED { x(i, j) = (x(i, j) - value) * scale(j); });
    });
  });
}

// Minimises |b - Az|² + Σ penalty |z|², given G Gᴴ = AᴴA + penalty, with one step of refinement.
// Returns the minimum, and leaves the residual in b if it is wanted. `order` maps an index of G to one of z.
template <class G, class Order, class Penalty>
JMMSE_INLINE Real ridge(Matrix<Scalar> A, G g, Matrix<Real> scale, Order order, Penalty penalty, Matrix<Scalar> b,
                        Matrix<Scalar> z, Matrix<Scalar> step, bool residual_wanted) {
  int n = A.cols;
  auto ordered = [&](int j) INLINED -> Scalar& { return step(order(j)); };
  auto objective = [&]() INLINED {
    return long_sum(A.rows, [&](int i) INLINED { return abs2(b(i)); }) +
           sum(0, n, [&](int j) INLINED { return abs2(z(j)) * penalty(j); });
  };
  each(0, n, [&](int j) INLINED { z(j) = Scalar(0); });
  Real minimum = 0;
  for (int round = 0; round < 2; ++round) {
    each(0, n, [&](int j) INLINED { step(j) = z(j) * -penalty(j); });
    add_adjoint_product(A, b, step);
    solve_lower(n, g, scale, ordered);
    // A Newton step lowers the objective by |G⁻¹ gradient|², which is small the second time.
    bool done = round == 1 && !residual_wanted;
    if (done) minimum = objective() - sum(0, n, [&](int j) INLINED { return abs2(step(j)); });
    solve_adjoint(n, g, scale, ordered);
    each(0, n, [&](int j) INLINED { z(j) = z(j) + step(j); });
    if (done) return minimum;
    multiply_vector(0, A.rows, 0, n, A, step, [&](int i, Scalar value) INLINED { b(i) = b(i) - value; });
  }
  return objective();
}
