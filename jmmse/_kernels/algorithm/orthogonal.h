// Gram-Schmidt on the rows of a factor. See orthogonal.py.
#pragma once

class Orthogonalizer {
 public:
  enum Order { kLongestFirst, kLeastExplainedFirst, kInTurn, kAsLastTime };

  JMMSE_INLINE Orthogonalizer(int n, int max_cols, Arena& arena)
      : inverse_length(arena.take<Real>(n)),
        row(arena.take(max_cols)),
        combination(arena.take(n)),
        again(arena.take(n)),
        spread(arena.take<Real>(n)),
        left(arena.take<Real>(n)),
        score(arena.take<Real>(n)),
        taken(arena.take<Real>(n)) {}

  // Takes from each of the `rows` its projections on those before it, and sets their `lengths`. The same row
  // operations are made on `transform`, and column j of `shares` is the length that step j took from each later
  // row. Either of those two may have no columns.
  JMMSE_OUTLINE void run(Matrix<Scalar> rows, Order order, Matrix<Real> lengths, Matrix<Scalar> transform,
                         Matrix<Scalar> shares) {
    int n = rows.rows, r = rows.cols;
    each(0, n, [&](int i) INLINED {
      spread(i) = square_root(row_square(rows, i));
      lengths(i) = inverse_length(i) = 0;
      left(i) = 1;
    });
    for (int j = 0; j < n; ++j) {
      Real chosen = order == kInTurn ? Real(j) : order == kAsLastTime ? taken(j) : longest(rows, order, j);
      set(taken.block(j, 1), chosen);
      pick_row(chosen, rows, row);
      pick_row(chosen, transform, combination);

      // Projecting a second time keeps a short row accurate beside long ones.
      each(0, n, [&](int i) INLINED {
        Real inverse = inverse_length(i);
        again(i) = sum(0, r, [&](int c) INLINED { return row(c) * (conj(rows(i, c)) * inverse); }) * inverse;
      });
      subtract_again(rows, row);
      subtract_again(transform, combination);

      // The second projection leaves this little of a row that the earlier ones span entirely.
      Real negligible = kArithmeticRoundings * n * kRoundoff * kRoundoff * pick(chosen, 0, n, spread);
      Real length = square_root(sum(0, r, [&](int c) INLINED { return abs2(row(c)); }));
      length = keep(!(length <= negligible), length);
      Real inverse = ratio_or_zero(1, length);
      each(0, n, [&](int i) INLINED {
        Mask is_chosen = chosen == Real(i), later = (left(i) != 0) & !is_chosen;
        Scalar share = keep(later, sum(0, r, [&](int c) INLINED { return rows(i, c) * (conj(row(c)) * inverse); }));
        Scalar slope = share * inverse;
        if (shares.cols) shares(i, j) = share;
        loop(0, r, [&](int c) INLINED {
          rows(i, c) = select(is_chosen, keep(length != 0, row(c)), rows(i, c) - slope * row(c));
        });
        loop(0, transform.cols, [&](int c) INLINED {
          transform(i, c) = select(is_chosen, combination(c), transform(i, c) - slope * combination(c));
        });
        lengths(i) = select(is_chosen, length, lengths(i));
        inverse_length(i) = select(is_chosen, inverse, inverse_length(i));
        left(i) = keep(later, Real(1));
      });
    }
  }

  // Leaves orthonormal directions, and zeros for the rows that depend on earlier ones.
  JMMSE_INLINE void normalize(Matrix<Scalar> rows, Order order, Matrix<Real> lengths) {
    run(rows, order, lengths, rows.columns(0, 0), rows.columns(0, 0));
    fill(rows, [&](int i, int c) INLINED { return rows(i, c) * inverse_length(i); });
  }

 private:
  // At first no row is explained at all.
  JMMSE_INLINE Real longest(Matrix<Scalar> rows, Order order, int step) {
    each(0, rows.rows, [&](int i) INLINED {
      Real square = row_square(rows, i);
      if (order == kLeastExplainedFirst && step > 0) square = ratio_or_zero(square, abs2(spread(i)));
      score(i) = select(left(i) != 0, square, Real(-1));
    });
    return choose(0, rows.rows, score).index;
  }

  JMMSE_INLINE void subtract_again(Matrix<Scalar> rows, Matrix<Scalar> from) {
    multiply_vector(
        0, rows.cols, 0, rows.rows, [&](int c, int i) INLINED { return rows(i, c); }, again,
        [&](int c, Scalar value) INLINED { from(c) = from(c) - value; });
  }

  Matrix<Real> inverse_length;
  Matrix<Scalar> row, combination, again;  // the chosen row, its row of the transform, and its second projections
  Matrix<Real> spread, left, score, taken;
};
