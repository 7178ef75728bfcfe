// Products that skip what is zero in every lane, as most of a seasonal or an ARIMA transition is.
#pragma once

// With up to this many states, skipping costs more than it saves.
constexpr int kDenseStates = 6;
// A term costs this many times as much in a list as in a dense product.
constexpr int kListedCost = kStripIsVector ? 8 : 3;

// Memory for integers. Each gets a Real, so that the size is the same whatever the lanes.
template <class T>
JMMSE_INLINE T* take_integers(Arena& arena, int count) {
  static_assert(sizeof(T) <= sizeof(Real));
  return reinterpret_cast<T*>(arena.reserve(count));
}

// The entries of an n x n matrix that are not zero in every lane, column by column, if they are few.
class Nonzeros {
 public:
  JMMSE_INLINE Nonzeros(Arena& arena, int n)
      : capacity_(n > kDenseStates ? n * n / kListedCost : 0),
        count_(take_integers<int>(arena, capacity_ > 0)),
        places_(take_integers<Place>(arena, capacity_)) {}

  JMMSE_INLINE void find(Columns A) const {
    if (!capacity_) return;
    int count = 0;
    for (int k = 0; k < A.cols && count <= capacity_; ++k) {
      for (int i = 0; i < A.rows; ++i) {
        if (any(A(i, k) != 0) && count++ < capacity_) places_[count - 1] = {short(i), short(k)};
      }
    }
    *count_ = count;
  }

  JMMSE_INLINE bool are_few() const { return capacity_ && *count_ <= capacity_; }

  // C = A B, for an A with these nonzeros. The terms are added in the order of a dense product.
  template <Triangle kTriangle = kFull, class Left, class Right>
  JMMSE_INLINE void multiply(Left A, Right B, Columns C) const {
    clear(C);
    for_each([&](int i, int k) INLINED {
      Real entry = A(i, k);
      for (int j = 0; j < (kTriangle == kRightLower ? k + 1 : C.cols); ++j) add_product(C(i, j), entry, B(k, j));
    });
  }

  // C = Aᵀ B.
  template <class Right>
  JMMSE_INLINE void multiply_transposed(Columns A, Right B, Columns C) const {
    clear(C);
    for_each([&](int i, int k) INLINED {
      Real entry = A(i, k);
      for (int j = 0; j < C.cols; ++j) add_product(C(k, j), entry, B(i, j));
    });
  }

  // C = B A.
  JMMSE_INLINE void multiply_on_right(Columns B, Columns A, Columns C) const {
    clear(C);
    for_each([&](int i, int k) INLINED {
      Real entry = A(i, k);
      for (int j = 0; j < C.rows; ++j) add_product(C(j, k), B(j, i), entry);
    });
  }

 private:
  struct Place {
    short row, column;
  };

  template <class F>
  JMMSE_INLINE void for_each(F body) const {
    for (int e = 0, count = *count_; e < count; ++e) body(places_[e].row, places_[e].column);
  }

  int capacity_;
  int* count_;
  Place* places_;
};
