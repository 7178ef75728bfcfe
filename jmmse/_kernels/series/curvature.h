// The curvature N of gradient.h, on its way backwards. It is a matrix on the fast path, and a root on the careful one.
//
// A precise row that earlier ones nearly predict makes N huge, and going back through those rows cancels that again.
// A matrix keeps the rounding of its peak. A root keeps that of the peak's square root, as the slope r does.
#pragma once

template <bool kAsRoot>
class Curvature;

template <>
class Curvature<false> : Shaped {
 public:
  JMMSE_INLINE Curvature(Workspace& w, Arena& arena) : Shaped(w), w_(w), N_(arena.take_columns(s_.n, s_.n)) {
    spare = arena.take_columns(s_.n, s_.n), other_ = arena.take_columns(s_.n, s_.n), NK_ = arena.take_columns(s_.n);
  }

  JMMSE_INLINE void load() { fill(N_, w_.curvature); }
  JMMSE_INLINE void store(Block) { fill(w_.curvature, N_); }

  // If `copy` is a column, it gets the diagonal.
  JMMSE_INLINE void copy_to(Columns copy) const {
    fill(copy, [&](int i, int j) INLINED { return N_(i, s_.has_factored_process() ? j : i); });
  }

  // KᵀN K. The next two need it to be called first.
  JMMSE_INLINE Real along(Columns K) {
    multiply(N_, K, NK_);
    return dot(K, NK_);
  }

  JMMSE_INLINE Real times_gain(int j) const { return NK_(j); }

  // `index` counts the rows of the whole series. `own` is 1 / s, and `precision` is Π.
  JMMSE_INLINE void through_row(Count /* index */, Columns h, Real /* own */, Real precision) {
    // N + hᵀv + vᵀh is the new N.
    for (int j = 0; j < s_.n; ++j) NK_(j) = precision * Float(0.5) * h(j) - NK_(j);
    fill(N_, [&](int j, int k) INLINED { return N_(j, k) + h(j) * NK_(k) + NK_(j) * h(k); });
    raise_peaks();
  }

  JMMSE_INLINE void through_transition(Transition transition) {
    transition.pull_back_curvature(N_, spare, other_);
    raise_peaks();
  }

  JMMSE_INLINE void remove_flat_shares(Link link) { remove_shares_on_both_sides(link, N_); }

  Columns spare;  // n x n, and free between calls

 private:
  JMMSE_INLINE void raise_peaks() {
    for (int j = 0; j < s_.n; ++j) w_.peak_curvature(j) = larger(N_(j, j), w_.peak_curvature(j));
  }

  Workspace& w_;
  Columns N_, other_, NK_;
};

// N = TᵀT. Each row of the series fills a spare row of T. When none is left, they are folded into the first n.
template <>
class Curvature<true> : Shaped {
 public:
  JMMSE_INLINE Curvature(Workspace& w, Arena& arena) : Shaped(w), w_(w), T_(arena.take_columns(root_rows(s_), s_.n)) {
    other_ = arena.take_columns(T_.rows, s_.n), TK_ = arena.take_columns(T_.rows);
    spare = {other_.data, s_.n, s_.n, s_.n};
  }

  JMMSE_INLINE void load() { fill(T_, w_.curvature_root); }

  JMMSE_INLINE void store(Block block) {
    fill(w_.curvature_root, T_);
    if (block.first == 0) copy_to(w_.curvature);
  }

  JMMSE_INLINE void copy_to(Columns copy) const {
    if (copy.cols == 1) return fill(copy, [&](int i, int) INLINED { return dot(T_.column(i), T_.column(i)); });
    Columns S = transposed_root();
    // The lower triangle, a few columns at a time.
    for (int left = 0; left < s_.n; left += kStrip) {
      int rows = s_.n - left, cols = rows < kStrip ? rows : kStrip;
      multiply(S.block(left, rows), T_.columns(left, cols), copy.block(left, rows).columns(left, cols));
    }
    for (int j = 1; j < s_.n; ++j) {
      for (int i = 0; i < j; ++i) copy(i, j) = copy(j, i);
    }
  }

  JMMSE_INLINE Real along(Columns K) {
    multiply(T_, K, TK_);
    return dot(TK_, TK_);
  }

  JMMSE_INLINE Real times_gain(int j) const { return dot(T_.column(j), TK_); }

  JMMSE_INLINE void through_row(Count index, Columns h, Real own, Real /* precision */) {
    subtract_outer(T_, TK_, h);
    int row = s_.n + int(index % (T_.rows - s_.n));
    Real weight = square_root(own);
    for (int j = 0; j < s_.n; ++j) T_(row, j) = weight * h(j);
    if (row == s_.n) fold();
  }

  JMMSE_INLINE void through_transition(Transition transition) { transition.pull_back_root(T_, other_); }

  JMMSE_INLINE void remove_flat_shares(Link link) { remove_shares_of_rows(link, T_); }

  Columns spare;

 private:
  // Tᵀ, in the memory of `spare`. Products with it run down its columns, which makes them vectors.
  JMMSE_INLINE Columns transposed_root() const {
    Columns S{other_.data, s_.n, T_.rows, s_.n};
    fill(S, transposed(T_));
    return S;
  }

  // T = Q R becomes R. Modified Gram-Schmidt finds that as accurately as rotations do, with only n square roots.
  JMMSE_INLINE void fold() {
    Columns S = transposed_root(), products = TK_.block(0, s_.n);
    clear(T_);
    for (int j = 0; j < s_.n; ++j) {
      multiply(S.block(j, s_.n - j), transposed(S.block(j, 1)), products.block(j, s_.n - j));
      Real square = products(j), inverse = keep(!(square <= kLeastSquare), 1 / square);
      for (int k = j; k < s_.n; ++k) T_(j, k) = products(k) * (inverse * square_root(square));
      int later = s_.n - j - 1;
      auto scaled_pivot_row = [&](int i) INLINED { return S(j, i) * inverse; };
      subtract_outer(S.block(j + 1, later), products.block(j + 1, later), scaled_pivot_row);
    }
  }

  Workspace& w_;
  Columns T_, other_, TK_;
};
