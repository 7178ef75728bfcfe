// Matrices of lanes and their memory, for the solve and for series.
#pragma once

// The solve works along rows, and the recursion of a series down columns.
enum Order { kByRows, kByColumns };

template <class T, Order kOrder = kByRows>
struct Matrix {
  T* data;
  int rows, cols, stride;

  JMMSE_INLINE T* at(int i, int j) const { return data + (kOrder == kByRows ? i * stride + j : i + j * stride); }
  JMMSE_INLINE T& operator()(int i, int j = 0) const { return *at(i, j); }
  JMMSE_INLINE Matrix block(int first_row, int row_count) const { return {at(first_row, 0), row_count, cols, stride}; }
  JMMSE_INLINE Matrix columns(int first, int count) const { return {at(0, first), rows, count, stride}; }
  JMMSE_INLINE Matrix column(int j) const { return columns(j, 1); }
};

using Columns = Matrix<Real, kByColumns>;

// Hands out a problem's workspace. An odd stride spreads a matrix over the banks of shared memory and the sets of a
// cache.
class Arena {
 public:
  JMMSE_INLINE explicit Arena(Real* memory, Real* registers = nullptr, bool in_registers = false, int team = 1)
      : memory_(memory), registers_(registers), in_registers_(in_registers), team_(team) {}

  JMMSE_INLINE Real* reserve(Count count) { return memory_ + (used_ += count) - count; }

  template <class T = Scalar>
  JMMSE_INLINE Matrix<T> take(int rows, int cols = 1) {
    return carve<T>(memory_, used_, rows, cols, team_ > 1 || cols >= 32 ? cols | 1 : cols);
  }

  // For what is neither loaded nor stored: a CUDA thread that works alone keeps it in registers.
  template <class T = Scalar>
  JMMSE_INLINE Matrix<T> take_private(int rows, int cols = 1) {
    return in_registers_ ? carve<T>(registers_, registers_used_, rows, cols, cols) : take<T>(rows, cols);
  }

  JMMSE_INLINE Columns take_columns(int rows, int cols = 1) {
    int stride = JMMSE_LANES > 1 && rows >= 16 && cols > 1 ? rows | 1 : rows;
    return {reserve(Count(stride) * cols), rows, cols, stride};
  }

  // For a Real, or a struct of them.
  template <class T>
  JMMSE_INLINE T& take_one() {
    return *reinterpret_cast<T*>(reserve(sizeof(T) / sizeof(Real)));
  }

  JMMSE_INLINE Count used() const { return used_; }

 private:
  template <class T>
  JMMSE_INLINE static Matrix<T> carve(Real* base, Count& used, int rows, int cols, int stride) {
    Matrix<T> matrix{reinterpret_cast<T*>(base + used), rows, cols, stride};
    used += Count(rows) * stride * (sizeof(T) / sizeof(Real));
    return matrix;
  }

  Real *memory_, *registers_;
  bool in_registers_;
  int team_;
  Count used_ = 0, registers_used_ = 0;
};

JMMSE_INLINE int smaller(int a, int b) { return a < b ? a : b; }

template <int Value>
struct Constant {
  static constexpr int value = Value;
};
