// The real matrix products that XLA runs slowly: a batch of small ones, and one whose inner side is long. See
// native/products.py.
//
// Here a vector holds neighbouring entries of a row, and not one entry of several problems.
#pragma once

// left (right - mean Hᵀ), over the rows of the right factor that the mask keeps. Either factor may be stored
// transposed. If the result has a batch axis that neither has, each problem along it sums one part of the inner side.
class RowProduct {
 public:
  JMMSE_INLINE RowProduct(Shape shape, Arena& arena) : shape(shape), vectors(tiles(shape.m, kLanes)) {
    packed = arena.take(kRowsAtOnce, vectors);
    design = arena.take(shape.n, vectors);
    sums = arena.take(shape.prior_cols, vectors);
  }

  JMMSE_OUTLINE void run(const Job& job, Count problem) {
    auto start_of = [&](Slot slot) INLINED { return reinterpret_cast<Float*>(job.address(slot, problem)); };
    Count parts = job.arrays[kProjection].stride[0] || job.arrays[kY].stride[0] ? 1 : job.size[0];
    Count part = problem % parts, end = shape.inner * (part + 1) / parts;
    if (shape.n) pack(start_of(kH), design);
    fill(sums, [](int, int) INLINED { return Scalar(0); });
    for (Count first = shape.inner * part / parts; first < end; first += kRowsAtOnce) {
      Matrix<Scalar> right = packed.block(0, smaller(end - first, kRowsAtOnce));
      shape.right_transposed ? pack_columns(start_of(kY) + first, right) : pack(start_of(kY) + first * shape.m, right);
      if (shape.n) add_product_to(right, -1, start_of(kMean) + first * shape.n, shape.n, 1, design);
      for (int i = 0; shape.has(kMask) && i < right.rows; ++i) {
        if (!job.arrays[kMask].data[first + i]) fill(right.block(i, 1), [](int, int) INLINED { return Scalar(0); });
      }
      Count row_step = shape.left_transposed ? 1 : shape.inner, step = shape.left_transposed ? sums.rows : 1;
      add_product_to(sums, 1, start_of(kProjection) + first * step, row_step, step, right);
    }
    unpack(sums, start_of(kProduct));
  }

 private:
  static constexpr int kRowsAtOnce = 32;

  // `multiply`, with tiles that waste little on a row of one or two vectors.
  JMMSE_OUTLINE void add_product_to(Matrix<Scalar> total, Float sign, const Float* left, Count row_step, Count step,
                                    Matrix<Scalar> right) const {
    auto entry = [=](int i, int k) INLINED { return Scalar(left[i * row_step + k * step]); };
    auto add = [=](int i, int j, Scalar value) INLINED { total(i, j) = total(i, j) + value * Real(sign); };
    int j = 0;
    for (; j + 3 <= vectors && vectors != 4; j += 3) {
      for (int i = 0; i < total.rows; i += 4) tile<4, 3>(i, j, total.rows, j + 3, 0, right.rows, entry, right, add);
    }
    for (; j + 2 <= vectors; j += 2) {
      for (int i = 0; i < total.rows; i += 4) tile<4, 2>(i, j, total.rows, j + 2, 0, right.rows, entry, right, add);
    }
    for (int i = 0; j < vectors && i < total.rows; i += 8) {
      tile<8, 1>(i, j, total.rows, j + 1, 0, right.rows, entry, right, add);
    }
  }

  // A row's last vector reaches into the next row, except near the end. Those lanes take no part in the result.
  JMMSE_INLINE bool can_overlap(int rows_left) const { return rows_left * shape.m >= vectors * kLanes; }

  JMMSE_INLINE void pack(const Float* row, Matrix<Scalar> to) const {
    for (int i = 0; i < to.rows; ++i, row += shape.m) {
      if (!can_overlap(to.rows - i)) to(i, vectors - 1) = Scalar(0), memcpy(&to(i), row, shape.m * sizeof(Float));
      for (int j = 0; can_overlap(to.rows - i) && j < vectors; ++j) memcpy(&to(i, j), row + j * kLanes, sizeof(Real));
    }
  }

  JMMSE_INLINE void unpack(Matrix<Scalar> from, Float* row) const {
    for (int i = 0; i < from.rows; ++i, row += shape.m) {
      if (!can_overlap(from.rows - i)) memcpy(row, &from(i), shape.m * sizeof(Float));
      for (int j = 0; can_overlap(from.rows - i) && j < vectors; ++j)
        memcpy(row + j * kLanes, &from(i, j), sizeof(Real));
    }
  }

  JMMSE_INLINE void pack_columns(Float* first, Matrix<Scalar> to) const {
    Real column[kRowsAtOnce];
    for (int j = 0; j < vectors; ++j) {
      Scattered rows;
      for (int lane = 0; lane < kLanes; ++lane) {
        rows.at[lane] = reinterpret_cast<char*>(first + Count(smaller(j * kLanes + lane, shape.m - 1)) * shape.inner);
      }
      read_lanes(rows, rows[kLanes - 1] + to.rows * sizeof(Float), 0, to.rows, column);
      for (int i = 0; i < to.rows; ++i) to(i, j) = Scalar(column[i]);
    }
  }

  const Shape shape;
  const int vectors;  // in a row of the right factor
  Matrix<Scalar> packed, design, sums;
};
