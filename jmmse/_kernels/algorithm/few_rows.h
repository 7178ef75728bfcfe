// The fast path for far fewer rows than unknowns. It updates the prior's factor for one row after another, in n² each.
// It leaves a model with a flat coordinate pending.
//
// For one whitened row h, with a = hL and s_j = 1 + Σ_{k≥j} |a_k|², T_jj = √(s_{j+1} / s_j). Under that,
// T_kj = -conj(a_k) a_j / √(s_j s_{j+1}), so L T takes only running sums over the columns of L (Carlson, 1973).
#pragma once

class FewRows {
 public:
  JMMSE_INLINE FewRows(Shape shape, Arena& arena)
      : n(shape.n), m(shape.m), model(shape, arena, !shape.has(kCov)), store(model, arena), bound(model, arena) {
    gains = arena.take(m, n);
    innovation_scale = arena.take<Real>(m);
    a = arena.take(n);
    slope = arena.take(n);
    kept = arena.take<Real>(n);
    lost = arena.take<Real>(n);
    shift = arena.take(n);
    mean = arena.take(n);
  }

  JMMSE_INLINE bool run(Group& group) { return run_stages(*this, group, model.load(group)); }

  JMMSE_INLINE Mask factor() {
    Mask is_proper = team_all(n, [&](int j) INLINED { return model.penalty(j) != 0; });
    bound.prepare(model);
    // The factor's errors are roundings of the prior's spread, however far the data narrow it.
    Mask trusted = is_proper & (square_root(bound.strength) <= model.max_inflation());
    trusted = trusted & (bound.amplification <= kMaxSdChange);
    if (!any(trusted)) return trusted;
    for (int i = 0; i < m; ++i) {
      project(i);
      update_factor(i);
    }
    log_sd = -team_log_product(m, innovation_scale);
    return trusted;
  }

  JMMSE_INLINE Mask apply() {
    each(0, n, [&](int j) INLINED { shift(j) = Scalar(0); });
    chi2 = 0;
    for (int i = 0; i < m; ++i) {
      Scalar predicted = i == 0 ? Scalar(0) : sum(0, n, [&](int j) INLINED { return model.in.H(i, j) * shift(j); });
      Scalar innovation = (model.in.y(i) - predicted) * innovation_scale(i);
      chi2 = chi2 + abs2(innovation);
      each(0, n, [&](int j) INLINED { add_product(shift(j), gains(i, j), innovation); });
    }
    each(0, n, [&](int j) INLINED { mean(j) = model.in.mean(j) + shift(j); });
    return bound.holds(model, mean, chi2);
  }

  JMMSE_INLINE void store_data(Group& group) { store.fit(group, model, mean, chi2, log_sd); }
  JMMSE_INLINE void store_model(Group& group) { store.covariance(group, model, model.L); }

  const int n, m;
  Whitened model;
  Store store;

 private:
  // Sets a = hL for row i, and from it the entries of T.
  JMMSE_INLINE void project(int i) {
    each(0, tiles(n, kColumns), [&](int strip) INLINED {
      int left = strip * kColumns;
      tile<1, kColumns>(i, left, m, n, left, n, model.in.H, model.L,
                        [&](int, int j, Scalar value) INLINED { a(j) = value; });
    });
    Real after = 1, after_scale = 1;  // s_{j+1}, and 1 over its root
    for (int j = n - 1; j >= 0; --j) {
      Real here = after + abs2(a(j)), here_scale = inverse_square_root(here),
           diagonal = after * after_scale * here_scale;
      // T_jj is `kept` less `lost`. As in Information, a column that barely shrinks has that little subtracted.
      Mask barely = diagonal > Float(0.5);
      kept(j) = select(barely, Real(1), diagonal);
      lost(j) = keep(barely, abs2(a(j)) / (here * (1 + diagonal)));
      slope(j) = a(j) * (here_scale * after_scale);
      after = here, after_scale = here_scale;
    }
    innovation_scale(i) = after_scale;
  }

  // L = L T, and the gain of row i's whitened innovation. The rows of L are independent, and go side by side.
  JMMSE_INLINE void update_factor(int i) {
    in_strips(n, [&](int top, auto count) INLINED {
      constexpr int kRows = decltype(count)::value;
      Scalar later[kRows] = {};  // the sum of L_rk conj(a_k) over the columns to the right
      for (int j = top + kRows - 1; j >= 0; --j) {
        Scalar a_j = conj(a(j)), slope_j = slope(j);
        Real kept_j = kept(j), lost_j = lost(j);
        unrolled<kRows>([&](int r) INLINED {
          Scalar entry = model.L(top + r, j);
          model.L(top + r, j) = entry * kept_j - (entry * lost_j + later[r] * slope_j);
          add_product(later[r], entry, a_j);
        });
      }
      unrolled<kRows>([&](int r) INLINED { gains(i, top + r) = later[r] * innovation_scale(i); });
    });
  }

  static constexpr int kColumns = 2 * kTile;  // enough separate sums to hide the latency of each

  RoundingBound bound;
  Matrix<Scalar> gains, a, slope, shift, mean;
  Matrix<Real> innovation_scale;  // 1 over the standard deviation of each whitened row, given those before it
  Matrix<Real> kept, lost;
  Real log_sd, chi2;
};
