// The smoother's pass backwards over one block. See covariances.py for z.
#pragma once

// The smoothed covariances. `later_z` is the factor of the next step's z, given all data.
template <int N>
class SmoothedCovariances : Shaped {
 public:
  JMMSE_INLINE SmoothedCovariances(Workspace& w, Arena& arena) : Shaped(w), w_(w), turns_(arena, s_.n) {
    z_ = arena.take_columns(s_.n, s_.n), product_ = arena.take_columns(s_.n, s_.n),
    z_variances_ = arena.take_columns(s_.n);
  }

  JMMSE_INLINE void run(Block block) {
    fill(z_, w_.later_z);
    for (int t = block.count - 1; t >= 0; --t) {
      Gains g = w_.gains[t];
      Link link = w_.links[t];
      multiply<kRightLower>(link.G, z_, product_);
      fill(z_, link.E);
      triangularize(z_, product_, Columns(), Sweep<false>(turns_, 0), [](int, auto&) INLINED {});
      multiply<kRightLower>(link.basis, z_, product_);
      square_rows(product_, g.variances);
      check(g, link);
      // E has served, and the local memory must not escape from its registers.
      if (s_.has(kPosteriorFactor) || s_.has(kCov)) fill(link.E, product_), put_covariance(w_, t, link.E, g.variances);
    }
    fill(w_.later_z, z_);
  }

 private:
  JMMSE_INLINE void check(Gains g, Link link) {
    Real fault = 0;
    require(fault, all_of(s_.n, [&](int i) INLINED { return w_.limits.fits(g.variances(i)); }), kOverflow);
    require(fault, leaks_little(w_.totals.inflation, g, w_.limits.u), kIllConditioned);
    if (!kCareful) require(fault, is_in_fast_range(g.variances) & cancels_little(g, link), kIllConditioned);
    g.update_fault = fault;
  }

  // Whether the rounding in basis z is small beside the smoothed variances.
  JMMSE_INLINE Mask cancels_little(Gains g, Link link) {
    square_rows(z_, z_variances_);
    return all_of(s_.n, [&](int i) INLINED {
      Real terms = sum(0, i + 1, [&](int k) INLINED { return abs2(link.basis(i, k)) * z_variances_(k); });
      return terms * kLeakPerVariance <= g.variances(i);
    });
  }

  Workspace& w_;
  Turns turns_;
  Columns z_, product_, z_variances_;
};

// The smoothed mean of one series, and as many of its probes as `z` has columns for.
class SmoothedMean {
 public:
  JMMSE_INLINE SmoothedMean(Arena& arena, int n, int columns)
      : z(arena.take_columns(n, columns)), x(arena.take_columns(n, columns)), shift_(arena.take_columns(n, columns)) {}

  JMMSE_INLINE void step_back(Link link, History history) {
    multiply(link.G, z, x);
    multiply(link.z_gain, history.innovations, shift_);
    fill(z, [&](int i, int j) INLINED { return x(i, j) + shift_(i, j); });
    multiply<kLeftLower>(link.basis, z, shift_);
    fill(x, [&](int i, int j) INLINED { return history.predicted(i, j) + shift_(i, j); });
  }

  Columns z, x;

 private:
  Columns shift_;
};

template <int N>
class SmoothedMeans : Shaped {
 public:
  JMMSE_INLINE SmoothedMeans(Workspace& w, Arena& arena, int member)
      : Shaped(w), w_(w), track_(w.tracks[member]), mean_(arena, s_.n, kTrackColumns) {}

  JMMSE_INLINE void run(Block block) {
    fill(mean_.z, track_.z);
    for (int t = block.count - 1; t >= 0; --t) {
      mean_.step_back(w_.links[t], w_.history[t]);
      if (s_.has(kMean)) fill(w_.mean.at(t, s_.n), mean_.x);
      Real fault = w_.gains[t].update_fault;
      require(fault, all_of(s_.n, [&](int i) INLINED { return w_.limits.fits(mean_.x(i)); }), kOverflow);
      note(fault, rounding_fault(w_, track_.totals, track_.reach, mean_.x, w_.gains[t].variances));
      track_.totals.note(block.first + t, fault);
    }
    fill(track_.z, mean_.z);
  }

 private:
  Workspace& w_;
  Track track_;
  SmoothedMean mean_;
};
