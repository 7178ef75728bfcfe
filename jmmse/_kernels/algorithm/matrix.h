// Loops and reductions over the solve's matrices.
//
// The device supplies two loops. `loop` runs in full on every thread of a problem's team, and may
// only read the workspace. `each` shares its iterations among the team and then waits for it.
// On a CPU the team is one thread and the two are the same. Reductions named team_ are shared out
// too, so they may not stand inside `each`.
#pragma once

// body(first, count) for strips of kStrip and then for what is left, one by one. The count is a Constant.
template <class F>
JMMSE_INLINE void in_strips(int total, F body) {
  each(0, total / kStrip, [&](int strip) INLINED { body(strip * kStrip, Constant<kStrip>()); });
  if (kStrip > 1) each(total - total % kStrip, total, [&](int i) INLINED { body(i, Constant<1>()); });
}

// The entry-by-entry size of a matrix, as a factor of a product.
template <class A>
JMMSE_INLINE auto absolute(const A& a) {
  return [=](int i, int j) INLINED { return Scalar(magnitude(a(i, j))); };
}

template <class T>
JMMSE_INLINE auto into(Matrix<T> a) {
  return [=](int i, int j, T value) INLINED { a(i, j) = value; };
}

template <class A>
JMMSE_INLINE auto adjoint(const A& a) {
  return [=](int i, int j) INLINED { return conj(a(j, i)); };
}

template <class T, class F>
JMMSE_INLINE void fill(Matrix<T> a, F value) {
  each(0, a.rows, [&](int i) INLINED { loop(0, a.cols, [&](int j) INLINED { a(i, j) = value(i, j); }); });
}

// Writes one number of the workspace.
template <class T>
JMMSE_INLINE void set(Matrix<T> cell, T value) {
  each(0, 1, [&](int) INLINED { cell(0) = value; });
}

// Completes a Hermitian matrix from its lower triangle.
JMMSE_INLINE void mirror(Matrix<Scalar> a) {
  each(0, a.rows, [&](int i) INLINED { loop(0, i, [&](int j) INLINED { a(j, i) = conj(a(i, j)); }); });
}

JMMSE_INLINE Scalar identity(int i, int j) { return Scalar(Real(i == j ? 1 : 0)); }

template <class F>
JMMSE_INLINE auto sum(int begin, int end, F term) {
  decltype(term(0) + term(0)) total(0);
  loop(begin, end, [&](int k) INLINED { total = total + term(k); });
  return total;
}

// The squared length of row i.
template <class T>
JMMSE_INLINE Real row_square(Matrix<T> a, int i) {
  return sum(0, a.cols, [&](int j) INLINED { return abs2(a(i, j)); });
}

template <class F>
JMMSE_INLINE Mask all_of(int begin, int end, F holds) {
  Mask all = everywhere(true);
  loop(begin, end, [&](int k) INLINED { all = all & holds(k); });
  return all;
}

template <class T>
JMMSE_INLINE Mask is_all_finite(Matrix<T> a) {
  return team_all(a.rows,
                  [&](int i) INLINED { return all_of(0, a.cols, [&](int j) INLINED { return is_finite(a(i, j)); }); });
}

template <class F>
JMMSE_INLINE Real largest(int begin, int end, F value) {
  Real best = 0;
  loop(begin, end, [&](int k) INLINED { best = larger(value(k), best); });
  return best;
}

// Where a score is first largest. Each lane has its own answer, so the index is a Real.
struct Choice {
  Real index, score;
};

template <class F>
JMMSE_INLINE Choice choose(int begin, int end, F score) {
  Choice best{Real(begin), -infinity()};
  loop(begin, end, [&](int k) INLINED {
    Real candidate = score(k);
    best = {select(candidate > best.score, Real(k), best.index), larger(candidate, best.score)};
  });
  return best;
}

// value(index), for an index that differs from lane to lane.
template <class F>
JMMSE_INLINE auto pick(Real index, [[maybe_unused]] int begin, [[maybe_unused]] int end, F value) {
  using T = decltype(value(0) + value(0));
#if JMMSE_LANES == 1
  return T(value(int(index)));
#else
  T picked = value(begin);
  loop(begin + 1, end, [&](int k) INLINED { picked = select(index == Real(k), value(k), picked); });
  return picked;
#endif
}

// Copies row `index` of a.
JMMSE_INLINE void pick_row(Real index, Matrix<Scalar> a, Matrix<Scalar> row) {
#if JMMSE_LANES == 1
  each(0, a.cols, [&](int c) INLINED { row(c) = a(int(index), c); });
#else
  in_strips(a.cols, [&](int left, auto cols) INLINED {
    constexpr int kCols = decltype(cols)::value;
    Scalar picked[kCols];
    unrolled<kCols>([&](int c) INLINED { picked[c] = a(0, left + c); });
    loop(1, a.rows, [&](int i) INLINED {
      Mask chosen = index == Real(i);
      unrolled<kCols>([&](int c) INLINED { picked[c] = select(chosen, a(i, left + c), picked[c]); });
    });
    unrolled<kCols>([&](int c) INLINED { row(left + c) = picked[c]; });
  });
#endif
}

// Sums over observations go block by block: a running sum of 10,000 terms loses two digits.
template <class F>
JMMSE_INLINE void in_blocks(int count, F block) {
  constexpr int kBlock = 256;
  for (int begin = 0; begin < count; begin += kBlock) block(begin, smaller(begin + kBlock, count));
}

template <class F>
JMMSE_INLINE Real long_sum(int count, F term) {
  Real total = 0;
  in_blocks(count, [&](int begin, int end) INLINED { total = total + sum(begin, end, term); });
  return total;
}

template <class F>
JMMSE_INLINE Real team_sum(int count, F term) {
  Real total = 0;
  in_blocks(count, [&](int begin, int end) INLINED {
    Real part = 0;
    each(begin, end, [&](int k) INLINED { part = part + term(k); });
    total = total + part;
  });
  return over_team(total);
}

template <class F>
JMMSE_INLINE Mask team_all(int count, F holds) {
  Mask all = everywhere(true);
  each(0, count, [&](int k) INLINED { all = all & holds(k); });
  return throughout_team(all);
}

template <class F>
JMMSE_INLINE Real team_log_product(int count, F factor) {
  Real total = 0;
  in_blocks(count, [&](int begin, int end) INLINED {
    LogProduct product;
    each(begin, end, [&](int k) INLINED { product.multiply(factor(k)); });
    total = total + product.log();
  });
  return over_team(total);
}
