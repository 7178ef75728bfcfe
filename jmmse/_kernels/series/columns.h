// Records in the workspace, and loops and products over matrices that are stored column by column.
#pragma once

// In place of memory, for an Arena that only measures. Null would not do, since records hold references.
Real nowhere[1];

// Several of a Record(shape, arena), or else one that stands for them all.
template <class Record>
class Records : Shaped {
 public:
  JMMSE_INLINE Records(const Shape& shape, Arena& arena, Count count) : Shaped{shape} {
    Arena measure(nowhere);
    Record one(shape, measure);
    size_ = measure.used();
    data_ = arena.reserve(size_ * count);
    stride_ = count == 1 ? 0 : size_;
  }

  JMMSE_INLINE Record operator[](Count index) const {
    Arena arena(data_ + index * stride_);
    return Record(s_, arena);
  }

 private:
  Real* data_;
  Count size_, stride_;
};

template <class F>
JMMSE_INLINE void fill(Columns a, F value) {
  for (int j = 0; j < a.cols; ++j) {
    for (int i = 0; i < a.rows; ++i) a(i, j) = value(i, j);
  }
}

template <class F>
JMMSE_INLINE void add(Columns a, F term) {
  fill(a, [&](int i, int j) INLINED { return a(i, j) + term(i, j); });
}

JMMSE_INLINE void clear(Columns a) {
  fill(a, [](int, int) INLINED { return Real(0); });
}

JMMSE_INLINE void set_identity(Columns a) {
  fill(a, [](int i, int j) INLINED { return Real(i == j); });
}

JMMSE_INLINE auto transposed(Columns a) {
  return [=](int i, int j) INLINED { return a(j, i); };
}

template <class F>
JMMSE_INLINE Real sum(int begin, int end, F term) {
  if (begin >= end) return 0;
  Real total = term(begin);
  for (int k = begin + 1; k < end; ++k) total = total + term(k);
  return total;
}

JMMSE_INLINE Real dot(Columns a, Columns b, int begin = 0) {
  return sum(begin, a.rows, [&](int k) INLINED { return a(k) * b(k); });
}

// The entries of AᵀB.
JMMSE_INLINE auto inner(Columns A, Columns B) {
  return [=](int i, int j) INLINED { return dot(A.column(i), B.column(j)); };
}

JMMSE_INLINE auto magnitudes(Columns a) {
  return [=](int i, int j) INLINED { return magnitude(a(i, j)); };
}

// The size of the terms in a dot product.
JMMSE_INLINE Real dot_size(Columns sizes, Columns b, int begin = 0) {
  return sum(begin, b.rows, [&](int k) INLINED { return sizes(k) * magnitude(b(k)); });
}

template <class F>
JMMSE_INLINE Mask all_of(int count, F holds) {
  Mask all = everywhere(true);
  for (int k = 0; k < count; ++k) all = all & holds(k);
  return all;
}

enum Triangle { kFull, kLeftLower, kRightLower };

// C = A B. The zeros of a lower triangular factor must be stored. With kTidy, sums lose their residue, and `flat` has
// the flags of B.
template <Triangle kTriangle = kFull, bool kTidy = false, class Right>
JMMSE_INLINE void multiply(Columns A, Right B, Columns C, Tolerance tolerance = {}, Columns flat = {}) {
  in_strips(0, C.rows, [&](int top, int bottom, auto strip) INLINED {
    auto tile = [&](int left, auto width) INLINED {
      constexpr int kWidth = decltype(width)::value;
      int begin = kTriangle == kRightLower ? left : 0, end = kTriangle == kLeftLower ? bottom : A.cols;
      decltype(strip) totals[kWidth], sizes[kWidth];
      unrolled<kWidth>([&](int c)
                           INLINED { sizes[c] = magnitude(totals[c] = strip.at(A(top, begin)) * B(begin, left + c)); });
      for (int k = begin + 1; k < end; ++k) {
        auto a = strip.at(A(top, k));
        unrolled<kWidth>([&](int c) INLINED {
          totals[c] = totals[c] + a * B(k, left + c);
          if (kTidy) sizes[c] = sizes[c] + magnitude(a) * magnitude(B(k, left + c));
        });
      }
      unrolled<kWidth>([&](int c) INLINED {
        (kTidy ? without_residue(totals[c], sizes[c], tolerance.of(flat(left + c) != 0)) : totals[c])
            .store(C(top, left + c));
      });
    };
    // Two columns at a time halve the loads, unless that leaves a small triangle no zero to skip.
    int paired = C.cols > kUnrolledSizes || kTriangle != kRightLower ? C.cols / 2 * 2 : 0;
    for (int j = 0; j < paired; j += 2) tile(j, Constant<2>());
    for (int j = paired; j < C.cols; ++j) tile(j, Constant<1>());
  });
}

// C -= a bᵀ.
template <class Entry>
JMMSE_INLINE void subtract_outer(Columns C, Columns a, Entry b) {
  in_strips(0, C.rows, [&](int top, int, auto strip) INLINED {
    auto part = strip.at(a(top));
    for (int j = 0; j < C.cols; ++j) (strip.at(C(top, j)) - part * b(j)).store(C(top, j));
  });
}

// The squared length of each row of a lower triangular matrix.
JMMSE_INLINE void square_rows(Columns L, Columns squares) {
  for (int i = 0; i < L.rows; ++i) squares(i) = sum(0, i + 1, [&](int k) INLINED { return abs2(L(i, k)); });
}
