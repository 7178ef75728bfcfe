// Gauss-Jordan elimination with complete pivoting on the columns of the k = m + n rows X, which finds the n strongest
// and a basis Θ in which they are the identity. See elimination.py.
#pragma once

class Elimination {
 public:
  JMMSE_INLINE Elimination(Shape shape, Arena& arena) : n(shape.n), m(shape.m), k(m + n) {
    tableau = arena.take(k + n, n);
    B = tableau.block(0, k);
    basis = tableau.block(k, n);
    uncertainty = arena.take<Real>(k, n);
    step_of = arena.take<Real>(k);
    strength = arena.take<Real>(k);
    score = arena.take<Real>(k);
    pivot_row = arena.take<Real>(n);
    unit = arena.take<Real>(n);
    reach = arena.take<Real>(n);
    pivot_uncertainty = arena.take<Real>(n);
    ratio = arena.take(n);
    row_uncertainty = arena.take<Real>(k);
    step_uncertainty = arena.take<Real>(n);
    given_unit = arena.take<Real>(n);
  }

  // Step j moves its pivot to column j.
  JMMSE_OUTLINE void run(const Inputs& in, const Innovations& prior, Matrix<Real> sd) {
    fill(B.block(0, m), in.H);
    fill(B.block(m, n), prior.Z);
    fill(basis, [&](int i, int j) INLINED { return identity(i, j); });
    find_column_units(in.H, prior, in.shape.is_reverse() ? kMinSpreadShare : 0);
    find_row_strengths(in, prior, sd);
    LogProduct pivots;
    determined = everywhere(true);
    for (int j = 0; j < n; ++j) {
      if (has_exact) clear_residue(j, sd, in.given);
      Choice row = choose_row(j, sd);
      pick_row(row.index, B, ratio);
      Real column = choose(j, n, [&](int c) INLINED { return magnitude(ratio(c)) * unit(c); }).index;
      Scalar pivot = pick(column, j, n, ratio), displaced = ratio(j), inverse = reciprocal(pivot);
      Real displaced_unit = unit(j);
      determined = determined & (row.score > 0);
      pivots.multiply(modulus(pivot));
      each(0, n, [&](int c) INLINED {
        ratio(c) = divide(select(column == Real(c), displaced, ratio(c)), pivot);
        unit(c) = select(column == Real(c), displaced_unit, unit(c));
        if (c == j) pivot_row(j) = row.index;
        if (c == j && has_exact) step_uncertainty(j) = pick(row.index, 0, k, row_uncertainty);
      });
      if (has_exact) pass_on_uncertainty(j, row.index, column, inverse);
      in_strips(k + n, [&](int top, auto rows) INLINED { clear<decltype(rows)::value>(top, j, column, inverse); });
      each(0, k, [&](int i) INLINED {
        step_of(i) = select(row.index == Real(i), Real(j), step_of(i));
        strength(i) = keep(step_of(i) < 0, strength(i));
      });
    }
    fill(B, [&](int i, int j) INLINED { return select(step_of(i) < 0, B(i, j), Scalar(is_pivot(i, j))); });
    log_det = pivots.log();
  }

  // 1 where row i is pivot j.
  JMMSE_INLINE Real is_pivot(int i, int j) const { return keep(step_of(i) == Real(j), Real(1)); }

  // value(i) for the row i that is pivot j.
  template <class F>
  JMMSE_INLINE auto at_pivot(int j, F value) const {
    return pick(pivot_row(j), 0, k, value);
  }

  // value(j) if row i is pivot j, and 0 if it is none.
  template <class F>
  JMMSE_INLINE auto if_pivot(int i, F value) const {
    return keep(step_of(i) >= 0, pick(larger(step_of(i), 0), 0, n, value));
  }

  const int n, m, k;
  Matrix<Scalar> B, basis;  // X Θ, and Θ
  Matrix<Real> step_of;     // the step at which each row was the pivot, or -1
  Real log_det;             // of the pivot rows
  Mask determined;          // whether n pivots were found
  bool has_exact;           // in any lane; it only spares work

 private:
  JMMSE_INLINE void find_column_units(Matrix<Scalar> H, const Innovations& prior, Float least_share) {
    each(0, n, [&](int j) INLINED { reach(j) = largest(0, m, [&](int i) INLINED { return magnitude(H(i, j)); }); });
    Real least = largest(0, n, prior.spread) * least_share;
    auto spread = [&](int j) INLINED { return keep(prior.spread(j) > 0, larger(prior.spread(j), least)); };
    auto effect = [&](int j) INLINED { return reach(j) * select(prior.is_flat(j), infinity(), spread(j)); };
    Real cap = infinity();
    loop(0, n, [&](int j) INLINED { cap = select((effect(j) > 0) & (effect(j) < cap), effect(j), cap); });
    cap = cap * kMaxUnitRatio;
    each(0, n, [&](int j) INLINED {
      Real own = select(prior.spread(j) > 0, spread(j), 1 / select(reach(j) > 0, reach(j), 1));
      given_unit(j) = unit(j) = select(effect(j) > cap, cap / reach(j), own);
    });
  }

  JMMSE_INLINE void find_row_strengths(const Inputs& in, const Innovations& prior, Matrix<Real> sd) {
    each(0, k, [&](int i) INLINED {
      strength(i) = 1 / sd(i);
      step_of(i) = -1;
    });
    has_exact = any(!all_of(0, k, [&](int i) INLINED { return sd(i) != 0; }));
    if (!has_exact) return;
    Float rounding = kRankRoundings * in.given.roundoff, residue = kArithmeticRoundings * kRoundoff;
    each(0, k, [&](int i) INLINED {
      Real length = sum(0, n, [&](int j) INLINED { return magnitude(B(i, j)) * unit(j); });
      Real precedence = i < m ? keep(!prior.is_certain(in, i), Real(1)) : Real(1 / in.given.roundoff);
      strength(i) = select(sd(i) == 0, ratio_or_zero(precedence, length), strength(i));
      // A null row of the prior is a result, and rounding may turn it towards any coordinate.
      Real turning = i < m ? Real(0) : keep(sd(i) == 0, prior.size_of(B, i) * larger(Real(rounding), Real(residue)));
      loop(0, n, [&](int j) INLINED {
        uncertainty(i, j) = magnitude(B(i, j)) * rounding + ratio_or_zero(turning, prior.spread(j));
      });
      row_uncertainty(i) = square_root(sum(0, n, [&](int j) INLINED { return abs2(uncertainty(i, j) * unit(j)); }));
    });
  }

  // Sets to 0 the entries of exact rows, in the columns from j on, that rounding could explain.
  JMMSE_INLINE void clear_residue(int j, Matrix<Real> sd, Given given) {
    Float arithmetic_share = given.headroom() == 1 ? 1 : kArithmeticRoundings / given.headroom();
    Matrix<Real> column_length = reach;  // which is no longer in use
    each(j, n, [&](int c) INLINED {
      column_length(c) = square_root(sum(0, n, [&](int i) INLINED { return abs2(basis(i, c)) / abs2(given_unit(i)); }));
    });
    each(0, k, [&](int i) INLINED {
      Real of_pivots = sum(0, j, [&](int c) INLINED { return abs2(B(i, c) * step_uncertainty(c)); });
      Real spread = square_root(abs2(row_uncertainty(i)) + of_pivots);
      auto size = [&](int c) INLINED { return magnitude(B(i, c)) * unit(c); };
      auto is_residue = [&](int c) INLINED { return (sd(i) == 0) & (magnitude(B(i, c)) <= uncertainty(i, c)); };
      loop(j, n, [&](int c) INLINED { uncertainty(i, c) = lesser(spread * column_length(c), uncertainty(i, c)); });
      Mask is_spent = largest(j, n, size) <= largest(j, n, [&](int c) INLINED { return keep(is_residue(c), size(c)); });
      Real harmless = row_uncertainty(i) * (i < m ? arithmetic_share : j == 0);
      loop(j, n,
           [&](int c) INLINED { B(i, c) = keep(!(is_residue(c) & (is_spent | (size(c) <= harmless))), B(i, c)); });
    });
  }

  // The row with the largest whitened entry in the columns from j on. Exact rows go first.
  JMMSE_INLINE Choice choose_row(int j, Matrix<Real> sd) {
    in_strips(k, [&](int top, auto rows) INLINED {
      constexpr int kRows = decltype(rows)::value;
      Real size[kRows] = {};
      loop(j, n, [&](int c) INLINED {
        unrolled<kRows>([&](int i) INLINED { size[i] = larger(magnitude(B(top + i, c)) * unit(c), size[i]); });
      });
      unrolled<kRows>([&](int i) INLINED { score(top + i) = size[i] * strength(top + i); });
    });
    Choice best = choose(0, k, score);
    if (!has_exact) return best;
    Choice exact = choose(0, k, [&](int i) INLINED { return keep(sd(i) == 0, score(i)); });
    return {select(exact.score > 0, exact.index, best.index), best.score};
  }

  // Swaps columns j and `column` of some rows, and takes multiples of the pivot's column from the others.
  template <int Rows>
  JMMSE_INLINE void clear(int top, int j, Real column, Scalar inverse) {
    Matrix<Scalar> T = tableau.block(top, Rows);
    Scalar displaced[Rows], entry[Rows];
    unrolled<Rows>([&](int i) INLINED {
      displaced[i] = T(i, j);
      entry[i] = pick(column, j, n, [&](int c) INLINED { return T(i, c); });
    });
    loop(0, n, [&](int c) INLINED {
      Mask swapped = column == Real(c);
      Scalar multiple = ratio(c);
      unrolled<Rows>([&](int i) INLINED { T(i, c) = select(swapped, displaced[i], T(i, c)) - entry[i] * multiple; });
    });
    unrolled<Rows>([&](int i) INLINED { T(i, j) = entry[i] * inverse; });
  }

  // The same step, on the first-order bound of how far rounding the inputs could move each entry.
  JMMSE_INLINE void pass_on_uncertainty(int j, Real row, Real column, Scalar inverse) {
    each(0, k, [&](int i) INLINED {
      Real in_column = pick(column, j, n, [&](int c) INLINED { return uncertainty(i, c); });
      loop(j + 1, n, [&](int c) INLINED {
        Real own = select(column == Real(c), uncertainty(i, j), uncertainty(i, c));
        uncertainty(i, c) = own + in_column * magnitude(ratio(c));
      });
    });
    each(j + 1, n, [&](int c) INLINED {
      pivot_uncertainty(c) = pick(row, 0, k, [&](int i) INLINED { return uncertainty(i, c); });
    });
    each(0, k, [&](int i) INLINED {
      Real multiple = magnitude(pick(column, j, n, [&](int c) INLINED { return B(i, c); }) * inverse);
      loop(j + 1, n, [&](int c) INLINED { uncertainty(i, c) = uncertainty(i, c) + multiple * pivot_uncertainty(c); });
    });
  }

  Matrix<Scalar> tableau;  // B over Θ
  Matrix<Scalar> ratio;    // the pivot row over its pivot
  Matrix<Real> uncertainty, pivot_uncertainty, strength, score, unit, reach, pivot_row;
  Matrix<Real> given_unit;                         // `unit` before any columns are swapped
  Matrix<Real> row_uncertainty, step_uncertainty;  // the length of each row's as it was given, and of each pivot's
};
