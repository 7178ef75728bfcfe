// The smoother's pass backwards over one block. See covariances.py for z.
#pragma once

// The smoothed covariances. `later_z` is the factor of the next step's z, given all data, and `later_flat` its flags.
// With kTidy, some direction may stay open. On the fast path none does, and it is for the zeros that exact rows leave.
template <int N, bool kTidy>
class SmoothedCovariances : Shaped {
 public:
  JMMSE_INLINE SmoothedCovariances(Workspace& w, Arena& arena) : Shaped(w), w_(w), turns_(arena, s_.n) {
    z_ = arena.take_columns(s_.n, s_.n), product_ = arena.take_columns(s_.n, s_.n),
    z_variances_ = arena.take_columns(s_.n), flags_ = arena.take_columns(s_.n * kTidy);
  }

  JMMSE_INLINE void run(Block block) {
    fill(z_, w_.later_z);
    Columns flat{w_.later_flat.data, s_.n * kTidy, 1, s_.n};
    Tolerance tolerance = tolerance_where(w_, kCareful ? w_.totals.flat_left > 0 : w_.totals.has_exact != 0);
    for (int t = block.count - 1; t >= 0; --t) {
      Gains g = w_.gains[t];
      Link link = w_.links[t];
      multiply<kRightLower, kTidy>(link.G, z_, product_, tolerance, flat);
      fill(z_, link.E), fill(flags_, flat), kCareful ? fill(flat, link.E_flat) : clear(flat);
      triangularize(z_, flat, product_, flags_, Sweep<kTidy>(turns_, tolerance), [](int, auto&) INLINED {});
      if (kTidy) rescale<true>(z_, flat, [](int, Real) INLINED {});
      multiply<kRightLower, kTidy>(link.basis, z_, product_, tolerance, flat);
      kTidy ? split_variances(product_, flat, g.variances, flags_) : square_rows(product_, g.variances);
      check(g, link);
      // E has served, and the local memory must not escape from its registers.
      if (puts_covariances(s_)) fill(link.E, product_), put_covariance(w_, t, link.E, flat, g.variances);
    }
    fill(w_.later_z, z_);
  }

 private:
  // With kTidy, `flags_` holds the flat part of each variance.
  JMMSE_INLINE void check(Gains g, Link link) {
    Real fault = 0;
    Mask has_exact = w_.totals.has_exact != 0;
    auto fits = [&](int i) INLINED -> Mask {
      if (kCareful) return w_.limits.fits(g.variances(i));
      return (g.variances(i) < Float(kFastRange)) & (has_exact | (g.variances(i) > Float(1 / kFastRange)));
    };
    require(fault, all_of(s_.n, fits), kOverflow);
    for (int i = 0; kTidy && i < s_.n; ++i) g.variances(i) = select(flags_(i) == 0, g.variances(i), infinity());
    require(fault, leaks_little<kTidy>(w_.totals.inflation, g, w_.limits.u), kIllConditioned);
    if (!kCareful) require(fault, cancels_little(g, link) | has_exact, kIllConditioned);
    g.update_fault = fault;
  }

  // Whether the rounding in basis z is small beside the smoothed variances.
  JMMSE_INLINE Mask cancels_little(Gains g, Link link) {
    square_rows(z_, z_variances_);
    return all_of(s_.n, [&](int i) INLINED {
      Real terms = sum(0, i + 1, [&](int k) INLINED { return abs2(link.basis(i, k)) * z_variances_(k); });
      return terms * leak_per_variance(s_) <= g.variances(i);
    });
  }

  Workspace& w_;
  Turns turns_;
  Columns z_, product_, z_variances_, flags_;
};

template <int N>
using DeterminedCovariances = SmoothedCovariances<N, false>;
template <int N>
using TidiedCovariances = SmoothedCovariances<N, true>;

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
      : Shaped(w),
        w_(w),
        track_(w.tracks[member]),
        mean_(arena, s_.n, kTrackColumns),
        reach_(arena.take_columns(s_.n * kCareful)) {}

  JMMSE_INLINE void run(Block block) {
    bool has_exact = !kCareful && w_.may_have_exact_rows();
    fill(mean_.z, track_.z);
    for (int t = block.count - 1; t >= 0; --t) {
      mean_.step_back(w_.links[t], w_.history[t]);
      if (s_.has(kMean)) fill(w_.mean.at(t, s_.n), mean_.x);
      Real fault = w_.gains[t].update_fault;
      require(fault, all_of(s_.n, [&](int i) INLINED { return w_.limits.fits(mean_.x(i)); }), kOverflow);
      fill(reach_, [&](int i, int) INLINED { return larger(magnitude(mean_.x(i)), track_.reach(i)); });
      Columns reach = kCareful ? reach_ : track_.reach, variances = w_.gains[t].variances;
      note(fault, has_exact ? rounding_fault<true>(w_, track_.totals, reach, mean_.x, variances)
                            : rounding_fault(w_, track_.totals, reach, mean_.x, variances));
      track_.totals.note(block.first + t, fault);
    }
    fill(track_.z, mean_.z);
  }

 private:
  Workspace& w_;
  Track track_;
  SmoothedMean mean_;
  Columns reach_;
};
