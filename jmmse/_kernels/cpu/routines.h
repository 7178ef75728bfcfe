// Two steps of the fast path that plain JAX hands to the kernel, because XLA runs them slowly. See routines.py.
#pragma once

// The products of one model with its data. Every lane has the same model, so its matrices are read where they lie.
class Products {
 public:
  JMMSE_INLINE Products(Shape shape, Arena& arena) : n(shape.n), m(shape.m), k(shape.prior_cols), shape(shape) {
    residual = arena.take(m);
    projected = arena.take(k);
    prior_mean = arena.take(n);
    mean = arena.take(n);
    number = arena.take<Real>(1);
  }

  JMMSE_INLINE bool run(Group& group) {
    Count step = 0;
    do {
      if (step == 0 || !shape.has(kPredicted)) group.load(kPriorMean, prior_mean);
      group.load(kY, residual);
      store_number(group, kSignal, subtract_prediction(group));
      times(Shared{group.model_array(kProjection), m}, k, residual, projected);
      store_number(group, kExplained, long_sum(k, [&](int j) INLINED { return abs2(projected(j)); }));
      shape.has(kBasis) ? store_mean(group) : group.store(kProduct, projected);
    } while (group.go_to_next_work(step));
    return false;
  }

 private:
  // A matrix in the caller's layout, with each entry spread over the lanes.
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
  };

  // Enough separate sums to hide the latency of each.
  static constexpr int kSums = JMMSE_COMPLEX ? 4 : 8;

  // result = a x.
  JMMSE_OUTLINE static void times(Shared a, int rows, Matrix<Scalar> x, Matrix<Scalar> result) {
    auto entry = [&](int i, int) INLINED { return x.data[i]; };
    if (x.rows == 0) fill(result, [](int, int) INLINED { return Scalar(0); });
    in_blocks(x.rows, [&](int begin, int end) INLINED {
      auto add = [&](int i, int, Scalar sum) INLINED { result.data[i] = begin ? result.data[i] + sum : sum; };
      int top = 0;
      for (; rows - top > kSums / 2; top += kSums) tile<kSums, 1>(top, 0, rows, 1, begin, end, a, entry, add);
      if (top < rows) tile<kSums / 2, 1>(top, 0, rows, 1, begin, end, a, entry, add);
    });
  }

  // Makes y the weighted residual at the prior mean, and returns its squared length.
  JMMSE_INLINE Real subtract_prediction(const Group& group) {
    const Float* weights = group.model_array(kWeights);
    auto weigh = [&](int i, Scalar predicted) INLINED {
      return abs2(residual.data[i] = weights[i] == 0 ? Scalar(0) : (residual.data[i] - predicted) * Real(weights[i]));
    };
    if (shape.has(kPredicted)) {
      Shared predicted{group.model_array(kPredicted), 1};
      return long_sum(m, [&](int i) INLINED { return weigh(i, predicted(i)); });
    }
    Real total = 0;
    in_blocks(m, [&](int begin, int end) INLINED {
      Real part = 0;
      for (int top = begin; top < end; top += kSums) {
        tile<kSums, 1>(
            top, 0, end, 1, 0, n, Shared{group.model_array(kH), n},
            [&](int j, int) INLINED { return prior_mean.data[j]; },
            [&](int i, int, Scalar predicted) INLINED { part = part + weigh(i, predicted); });
      }
      total = total + part;
    });
    return total;
  }

  JMMSE_INLINE void store_mean(Group& group) {
    const Float* lengths = group.model_array(kLengths);
    times(Shared{group.model_array(kBasis), k}, n, projected, mean);
    Real offset = sum(0, n, [&](int j) INLINED {
      mean.data[j] = mean.data[j] + prior_mean.data[j];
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
  Matrix<Scalar> residual, projected, prior_mean, mean;
  Matrix<Real> number;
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
