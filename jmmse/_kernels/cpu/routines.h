// Steps of the fast path that plain JAX hands to the kernel, because XLA runs them slowly. See routines.py.
#pragma once

// A matrix that every lane has. It is read where it lies, in the caller's layout.
struct Shared {
  const Float* data;
  Count cols;

  JMMSE_INLINE Scalar operator()(int i, int j = 0) const {
#if JMMSE_COMPLEX
    return Scalar(data[2 * (i * cols + j)], data[2 * (i * cols + j) + 1]);
#else
    return data[i * cols + j];
#endif
  }

  JMMSE_INLINE bool is_lower_triangular(int rows) const {
    constexpr int kParts = 1 + JMMSE_COMPLEX;
    for (int i = 0; i < rows; ++i) {
      int nonzero = 0;
      for (Count j = (i + 1) * kParts; j < cols * kParts; ++j) nonzero |= data[i * cols * kParts + j] != 0;
      if (nonzero) return false;
    }
    return true;
  }
};

// Enough separate sums to hide the latency of each.
constexpr int kSums = JMMSE_COMPLEX ? 4 : 8;

// result = a x.
JMMSE_OUTLINE void times(Shared a, const Matrix<Scalar>& vector, const Matrix<Scalar>& product, bool is_lower = false) {
  Matrix<Scalar> x = vector, result = product;
  auto entry = [&](int i, int) INLINED { return x.data[i]; };
  if (x.rows == 0) fill(result, [](int, int) INLINED { return Scalar(0); });
  in_blocks(x.rows, [&](int begin, int end) INLINED {
    auto add = [&](int i, int, Scalar sum) INLINED { result.data[i] = begin ? result.data[i] + sum : sum; };
    int top = 0, rows = result.rows;
    for (; rows - top > kSums / 2; top += kSums) {
      tile<kSums, 1>(top, 0, rows, 1, begin, is_lower ? smaller(end, top + kSums) : end, a, entry, add);
    }
    if (top < rows) tile<kSums / 2, 1>(top, 0, rows, 1, begin, end, a, entry, add);
  });
}

// The products of one model with its data, each of which may have a mask of its own.
class Products {
 public:
  JMMSE_INLINE Products(Shape shape, Arena& arena) : n(shape.n), m(shape.m), k(shape.prior_cols), shape(shape) {
    b = arena.take(m);
    predicted = arena.take(m);
    fitted = arena.take(shape.has(kResidual) ? m : 0);
    mask = arena.take<Real>(shape.has(kMask) ? m : 0);
    t = arena.take(k);
    prior_mean = arena.take(n);
    shift = arena.take(n);
    number = arena.take<Real>(1);
  }

  JMMSE_INLINE bool run(Group& group) {
    Count step = 0;
    // The mean moves by the basis times t, or by the gain times b.
    Shared basis{group.model_array(kBasis), k}, gain{group.model_array(kGain), m};
    bool has_mean = shape.has(kBasis) || shape.has(kGain);
    bool is_lower = shape.has(kBasis) && basis.is_lower_triangular(n);
    Shared projection{group.model_array(kProjection), m};
    bool whitens = k == m && projection.is_lower_triangular(k);
    do {
      if (step == 0 || !shape.has(kPredicted)) predict(group);
      group.load(kY, b);
      if (shape.has(kMask)) group.load_as<unsigned char>(kMask, mask);
      store_number(group, kSignal, subtract_prediction(group));
      times(projection, b, t, whitens);
      store_number(group, kExplained, long_sum(k, [&](int j) INLINED { return abs2(t.data[j]); }));
      group.store(has_mean ? kProjected : kProduct, t);
      if (!has_mean) {
        group.store(kResidual, b);
        continue;
      }
      shape.has(kGain) ? times(gain, b, shift) : times(basis, t, shift, is_lower);
      if (shape.has(kResidual)) store_residual(group);
      store_mean(group);
    } while (group.go_to_next_work(step));
    return false;
  }

 private:
  JMMSE_INLINE void predict(Group& group) {
    group.load(kPriorMean, prior_mean);
    if (shape.has(kPredicted)) return fill(predicted, Shared{group.model_array(kPredicted), 1});
    times(Shared{group.model_array(kH), n}, prior_mean, predicted);
  }

  // Makes y the weighted residual b at the prior mean, and returns its squared length.
  JMMSE_INLINE Real subtract_prediction(const Group& group) {
    const Float* weights = group.model_array(kWeights);
    Scalar *y = b.data, *expected = predicted.data;
    auto weighted = [&](int i)
                        INLINED { return weights[i] == 0 ? Scalar(0) : (y[i] - expected[i]) * Real(weights[i]); };
    if (!shape.has(kMask)) return long_sum(m, [&](int i) INLINED { return abs2(y[i] = weighted(i)); });
    return long_sum(m, [&](int i) INLINED { return abs2(y[i] = keep(mask.data[i] != 0, weighted(i))); });
  }

  JMMSE_INLINE void store_residual(Group& group) {
    const Float* weights = group.model_array(kWeights);
    times(Shared{group.model_array(kH), n}, shift, fitted);
    Mask usable =
        is_finite(long_sum(m, [&](int i) INLINED { return abs2(b(i) = b(i) - fitted(i) * Real(weights[i])); }));
    if (any(!usable)) fill(b, [&](int i, int) INLINED { return keep(usable, b(i)); });
    group.store(kResidual, b);
  }

  JMMSE_INLINE void store_mean(Group& group) {
    const Float* lengths = group.model_array(kLengths);
    Matrix<Scalar> mean = shift;
    Real offset = sum(0, n, [&](int j) INLINED {
      mean.data[j] = shift.data[j] + prior_mean.data[j];
      return (magnitude(mean.data[j]) + magnitude(prior_mean.data[j])) * lengths[j];
    });
    group.store(kProduct, mean);
    store_number(group, kOffset, offset);
  }

  JMMSE_INLINE void store_number(Group& group, Slot slot, Real value) {
    set(number, value);
    group.store(slot, number);
  }

  const int n, m, k;
  const Shape shape;
  Matrix<Scalar> b, predicted, fitted, t, prior_mean, shift;
  Matrix<Real> mask, number;
};

// A shared matrix times each problem's y, or its mask.
class Times {
 public:
  JMMSE_INLINE Times(Shape shape, Arena& arena)
      : is_mask(shape.has(kMask)),
        mask(arena.take<Real>(shape.m)),
        column(arena.take(shape.m)),
        product(arena.take(shape.prior_cols)) {
    if (!JMMSE_COMPLEX) column.data = reinterpret_cast<Scalar*>(mask.data);
  }

  JMMSE_INLINE bool run(Group& group) {
    Count step = 0;
    do {
      is_mask ? group.load_as<unsigned char>(kMask, mask) : group.load(kY, column);
      if (JMMSE_COMPLEX && is_mask) fill(column, [&](int i, int) INLINED { return Scalar(mask(i)); });
      times(Shared{group.model_array(kProjection), column.rows}, column, product);
      group.store(kProduct, product);
    } while (group.go_to_next_work(step));
    return false;
  }

 private:
  const bool is_mask;
  Matrix<Real> mask;
  Matrix<Scalar> column, product;
};

// The lower triangular T with T Tᴴ M = I.
class InverseRoot {
 public:
  JMMSE_INLINE InverseRoot(Shape shape, Arena& arena)
      : n(shape.n), M(arena.take(n, n)), T(arena.take(n, n)), scale(arena.take<Real>(n)) {}

  JMMSE_INLINE bool run(Group& group) {
    group.load(kInformation, M);
    cholesky(n, reversed(M), scale, 0);
    fill(T, [&](int i, int j) INLINED { return identity(i, j); });
    divide_by_adjoint(n, n, true, reversed(T), reversed(M), scale);
    group.store(kProduct, T);
    return false;
  }

 private:
  const int n;
  Matrix<Scalar> M, T;
  Matrix<Real> scale;
};
