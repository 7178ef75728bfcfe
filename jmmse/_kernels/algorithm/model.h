// The load stage of the fast path. See model.py, which has the notation.
#pragma once

// A model as it is loaded: the prior's factor, and H whitened in place.
class Whitened {
 public:
  // `in_place` makes L of a triangular prior where that was loaded, which leaves no spare square.
  JMMSE_INLINE Whitened(Shape shape, Arena& arena, bool in_place = false) : n(shape.n), m(shape.m), in(shape, arena) {
    weight = arena.take<Real>(m);
    predicted = arena.take(shape.shared ? m : 0);
    L = in_place && shape.prior_form == kTriangular ? in.prior : arena.take_private(n, n);
    penalty = arena.take_private<Real>(n);
    prior_var = arena.take_private<Real>(n);
    column_square = arena.take_private<Real>(n);
    scale = arena.take_private<Real>(n);
  }

  JMMSE_INLINE static constexpr int private_size(int n) { return n * n * (1 + JMMSE_COMPLEX) + 4 * n; }

  // Loads the model and its first data. Returns whether the model is usable.
  JMMSE_INLINE Mask load(Group& group) {
    return load(group, []() INLINED { return everywhere(true); });
  }

  // The same, where `adjust_noise` may change the variances once the prior is known, or reject the model.
  template <class F>
  JMMSE_INLINE Mask load(Group& group, F adjust_noise) {
    in.load(group);
    Mask usable = in.dense.is_definite() & factor_prior();
    usable = usable & adjust_noise();
    usable = usable & weigh_rows();
    whiten_H();
    whiten_data(true);
    return usable &
           team_all(n, [&](int j) INLINED { return (column_square(j) < largest()) & (prior_var(j) < largest()); });
  }

  JMMSE_INLINE void load_next_data(Group& group) {
    bool new_mean = !group.is_same_for_all(kPriorMean);
    in.load_data(group, new_mean);
    whiten_data(new_mean);
  }

  // X = N⁻ᴴ X: from what responds to whitened rows, what responds to the rows as they were given.
  JMMSE_INLINE void unwhiten(Matrix<Scalar> X) const {
    if (in.has_dense_noise()) return in.dense.unwhiten(X);
    fill(X, [&](int i, int j) INLINED { return X(i, j) * weight(i); });
  }

  // The prior's memory, which is free once L is known.
  JMMSE_INLINE Matrix<Scalar> spare_square() const { return {in.prior.data, n, n, L.stride}; }

  // (R⁻¹)_ii.
  JMMSE_INLINE Real noise_precision(int i) const {
    return in.has_dense_noise() ? in.dense.precision(i) : abs2(weight(i));
  }

  // The sum of the noise's variance inflation factors, R_ii (R⁻¹)_ii. For diagonal noise, 1 will do.
  JMMSE_INLINE Real noise_inflation() const {
    if (!in.has_dense_noise()) return 1;
    return team_sum(m, [&](int i) INLINED { return abs2(in.dense.sd(i)) * in.dense.precision(i); });
  }

  // Between these, a variance is safe from overflow and underflow in all that follows.
  JMMSE_INLINE Float largest() const { return in.given.largest / kRangeMargin; }
  JMMSE_INLINE Float smallest() const { return in.given.smallest * kRangeMargin; }

  JMMSE_INLINE Float max_inflation() const { return kMaxInflation * in.given.headroom(); }

  const int n, m;
  Inputs in;                       // whose H is N⁻¹H, and whose y is b
  Matrix<Scalar> L;                // L Lᴴ = P, with 1 on a flat coordinate
  Matrix<Real> weight;             // 1 / sd, and 0 where y is not observed
  Matrix<Real> penalty;            // 1, or 0 on a flat coordinate
  Matrix<Real> prior_var;          // 0 on a flat coordinate
  Matrix<Real> column_square;      // the squared length of each column of H over the noise's sd
  Real noise_log_sd, dof, signal;  // the last is |b|²

 private:
  JMMSE_INLINE Mask factor_prior() {
    each(0, n, [&](int j) INLINED { penalty(j) = keep(!in.is_flat(j), Real(1)); });
    auto flat = [&](int j) INLINED { return penalty(j) == 0; };
    Form form = in.shape.prior_form;
    if (form == kDiagonal) {
      each(0, n, [&](int j) INLINED { prior_var(j) = keep(!flat(j), in.prior_variance(j)); });
      fill(L, [&](int i, int j)
                  INLINED { return i == j ? Scalar(square_root(select(flat(j), Real(1), prior_var(j)))) : Scalar(0); });
      return team_all(n, [&](int j) INLINED { return prior_var(j) >= 0; });
    }
    if (form == kTriangular) {
      in_strips(n, [&](int top, auto count) INLINED {
        constexpr int kRows = decltype(count)::value;
        Real square[kRows] = {};
        loop(0, top + kRows, [&](int j) INLINED {
          unrolled<kRows>([&](int r) INLINED {
            int i = top + r;
            L(i, j) = j > i ? Scalar(0) : select(flat(i) | flat(j), identity(i, j), in.prior(i, j));
            square[r] = square[r] + abs2(L(i, j));
          });
        });
        unrolled<kRows>([&](int r) INLINED {
          loop(top + kRows, n, [&](int j) INLINED { L(top + r, j) = Scalar(0); });
          prior_var(top + r) = square[r] * penalty(top + r);
        });
      });
      return !in.is_slanted();
    }
    Mask sound = everywhere(true);
    Float least_pivot = 1 / max_inflation();
    if (form == kDense) {
      sound = symmetrize(in.prior_matrix(), flat, scale, L);
      if (least_pivot < null_pivot(n, in.given)) least_pivot = null_pivot(n, in.given);
    } else {
      multiply_out(in.prior_matrix(), false, L);
    }
    sound = sound & team_all(n, [&](int i) INLINED {
              loop(i + 1, n, [&](int j) INLINED { L(i, j) = Scalar(0); });
              prior_var(i) = real(L(i, i)) * penalty(i);
              return real(L(i, i)) > smallest();
            });
    return sound & cholesky(n, L, scale, least_pivot);
  }

  // Returns whether each variance is within range.
  JMMSE_INLINE Mask weigh_rows() {
    Real rows = 0;
    Mask in_range = everywhere(true);
    noise_log_sd = -team_log_product(m, [&](int i) INLINED {
      Real variance = in.variance(i), w = weight(i) = inverse_square_root(variance);
      in_range = in_range & (variance > smallest()) & ((variance < largest()) | (w == 0));
      rows = rows + keep(w != 0, Real(1));
      return select(w == 0, Real(1), w);
    });
    if (in.has_dense_noise()) noise_log_sd = in.dense.log_sd();
    dof = over_team(rows) + team_sum(n, penalty) - Real(n);
    return throughout_team(in_range);
  }

  JMMSE_INLINE Scalar weighted(int i, Scalar value) const { return keep(weight(i) != 0, value * weight(i)); }

  JMMSE_INLINE void whiten_H() {
    bool is_diagonal = !in.has_dense_noise();
    in_strips(n, [&](int left, auto count) INLINED {
      constexpr int kCols = decltype(count)::value;
      Real square[kCols] = {};
      loop(0, m, [&](int i) INLINED {
        unrolled<kCols>([&](int c) INLINED {
          Scalar entry = weighted(i, in.H(i, left + c));
          square[c] = square[c] + abs2(entry);
          if (is_diagonal) in.H(i, left + c) = entry;
        });
      });
      unrolled<kCols>([&](int c) INLINED { column_square(left + c) = square[c]; });
    });
    if (is_diagonal) return;
    in.drop_missing(in.H);
    in.dense.whiten(in.H);
  }

  JMMSE_INLINE void whiten_data(bool new_mean) {
    bool is_diagonal = !in.has_dense_noise();
    if (!is_diagonal) {
      in.drop_missing(in.y);
      in.dense.whiten(in.y);
    }
    Real square = 0;
    auto subtract = [&](int i, Scalar prediction) INLINED {
      if (in.shape.shared) predicted(i) = prediction;
      square = square + abs2(in.y(i) = (is_diagonal ? weighted(i, in.y(i)) : in.y(i)) - prediction);
    };
    if (new_mean)
      multiply_vector(0, m, 0, n, in.H, in.mean, subtract);
    else
      each(0, m, [&](int i) INLINED { subtract(i, predicted(i)); });
    signal = over_team(square);
  }

  Matrix<Scalar> predicted;  // N⁻¹Hμ, kept for the next data
  Matrix<Real> scale;        // of the prior's factorisation
};
