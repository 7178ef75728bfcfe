// The recursion of the covariance over one block. See covariances.py, and recursion.py for the checks.
#pragma once

// On the fast path a variance must be this share of its terms', so that their rounding adds as little as a leak may.
constexpr Float kLeakPerVariance = kRoundoff * kRoundoff * kFastMargin * kFastMargin / kMaxLeak;

// Writes the covariance of step t, whose lower triangular factor is L. An open coordinate has a zero row there, and
// the factor marks it as `Cholesky` in _covariance.py says.
JMMSE_OUTLINE void put_covariance(Workspace& w, int t, Columns L, Columns variances, Real marker = infinity()) {
  int n = L.rows;
  Columns factor = w.factors.at(t, n, n), cov = w.covariances.at(t, n, n);
  if (w.shape().has(kPosteriorFactor)) fill(factor, transposed(L));
  if (w.shape().has(kCov)) multiply<kLeftLower>(L, transposed(L), cov);
  for (int i = 0; kCareful && i < n; ++i) {
    Mask is_open = variances(i) == infinity();
    if (w.shape().has(kPosteriorFactor)) factor(i, i) = select(is_open, marker, factor(i, i));
    if (w.shape().has(kCov)) cov(i, i) = select(is_open, infinity(), cov(i, i));
  }
}

// Adds a step to the inflation of recursion.py, and returns whether roundings of `u` still leak little.
JMMSE_INLINE Mask leaks_little(Real& inflation, Gains g, Float u) {
  inflation = inflation + sum(0, g.variances.rows, [&](int i) INLINED {
                return g.information(i) * (kCareful ? keep(is_finite(g.variances(i)), g.variances(i)) : g.variances(i));
              });
  return inflation * (u * u) <= (kCareful ? kMaxLeak : kMaxLeak / (kFastMargin * kFastMargin));
}

JMMSE_INLINE Mask is_in_fast_range(Columns variances) {
  return all_of(variances.rows, [&](int i) INLINED {
    return (variances(i) > Float(1 / kFastRange)) & (variances(i) < Float(kFastRange));
  });
}

// See tolerance_for in covariances.py.
JMMSE_INLINE Mask needs_tidying(Factor f) {
  Real variance = sum(0, f.L.cols, [&](int j) INLINED { return dot(f.L.column(j), f.L.column(j), j); });
  return (f.has_exact + sum(0, f.L.cols, f.flat) != 0) | (variance > kVague);
}

// On its first visit to a block it checks and adds up. On the way back it leaves what the smoother needs.
enum Visit { kFirst, kAgain, kLinking };

template <int N, Visit kVisit, bool kTidy>
class Covariances : Shaped {
 public:
  JMMSE_INLINE Covariances(Workspace& w, Arena& arena)
      : Shaped(w), w_(w), f_(s_, arena), moved_(arena.take_columns(s_.n, s_.n)), turns_(arena, s_.n) {
    shares_ = arena.take_columns(s_.n), sizes_ = arena.take_columns(s_.n), flags_ = arena.take_columns(s_.n),
    spare_ = arena.take_columns(s_.n, s_.n);
  }

  JMMSE_INLINE void run(Block block) {
    f_.copy(w_.factor);
    clear(flags_);
    totals_ = w_.totals;
    for (int t = 0; t < block.count; ++t) {
      Gains g = w_.gains[t];
      Link link = w_.links[kVisit == kLinking ? t : 0];
      if (kTidy) set_tolerance(w_.noises[t]);
      if (kVisit == kLinking) fill(link.basis, f_.L), set_identity(link.E);
      if (kVisit == kFirst && (s_.has(kReadingVar) || s_.has(kReadingCov))) put_readings(t, w_.rows[t].given);
      update(w_.noises[t], w_.rows[t], g, link);
      if (kVisit == kFirst) check(g);
      if (kVisit == kFirst && !s_.smooth && (s_.has(kPosteriorFactor) || s_.has(kCov))) put_filtered(t, g);
      g.predict_fault = 0;
      if (block.goes_on(t))
        predict(w_.transitions[t], w_.processes[t], g, link);
      else if (kVisit == kLinking)
        fill(link.G, link.E), clear(link.E);
      if (!kCareful && kVisit == kFirst) totals_.retry = totals_.retry + g.update_fault + g.predict_fault;
    }
    w_.factor.copy(f_);
    if (kVisit == kFirst) w_.totals = totals_;
  }

 private:
  JMMSE_INLINE void set_tolerance(Noise noise) {
    f_.has_exact = larger(f_.has_exact, noise.has_exact);
    tolerance_ = keep(needs_tidying(f_), Real(w_.limits.zero));
  }

  // The covariance of Hx. A reading that a flat column enters is open.
  JMMSE_INLINE void put_readings(int t, Columns H) {
    Columns shares{w_.staging, s_.n, s_.m, s_.n}, variances = w_.of_rows.column(0);
    for (int i = 0; i < s_.m; ++i) {
      Mask is_open = everywhere(false);
      for (int k = 0; k < s_.n; ++k) {
        shares_(k) = dot(H.column(i), f_.L.column(k), k);
        if (!kTidy) continue;
        Real size = sum(k, s_.n, [&](int j) INLINED { return magnitude(H(j, i) * f_.L(j, k)); });
        shares_(k) = without_residue(shares_(k), size, tolerance_);
        is_open = is_open | ((f_.flat(k) != 0) & (shares_(k) != 0));
      }
      variances(i) = select(is_open, infinity(), dot(shares_, shares_));
      if (s_.has(kReadingCov)) fill(shares.column(i), [&](int k, int) INLINED { return keep(!is_open, shares_(k)); });
    }
    if (s_.has(kReadingVar)) fill(w_.reading_var.at(t, s_.m), variances);
    if (!s_.has(kReadingCov)) return;
    fill(w_.reading_cov.at(t, s_.m, s_.m),
         [&](int i, int j) INLINED { return i == j ? variances(i) : inner(shares, shares)(i, j); });
  }

  JMMSE_INLINE void update(Noise noise, Rows rows, Gains g, Link link) {
    Real fault = rows.fault;
    if (kVisit != kAgain) clear(g.information);
    for (int i = 0; i < s_.m; ++i) {
      Columns h = rows.h.column(i), h_size = rows.size.column(i), gain = g.gain.column(i);
      for (int k = 0; k < s_.n; ++k) {
        shares_(k) = dot(h, f_.L.column(k), k);
        if (!kTidy) continue;
        sizes_(k) = dot_size(h_size, f_.L.column(k), k);
        shares_(k) = without_residue(shares_(k), sizes_(k), tolerance_);
        flags_(k) = f_.flat(k);
      }
      Sweep<kTidy> sweep(turns_, tolerance_);
      sweep.plan(noise.sd(i), shares_, f_.flat);
      Real inverse = kTidy ? ratio_or_zero(1, sweep.length) : 1 / sweep.length;
      auto find_gain = [&](Columns columns, Columns gain) INLINED {
        sweep.apply_to_lower(gain, columns);
        for (int j = 0; j < s_.n; ++j) gain(j) = gain(j) * inverse;
      };
      find_gain(f_.L, gain);
      if (kVisit == kLinking) find_gain(link.E, link.z_gain.column(i));

      Real precision = kTidy ? keep(!sweep.is_flat, inverse * inverse) : inverse * inverse;
      g.precision(i) = precision = precision * noise.observed(i);
      if (kCareful) g.innovation_var(i) = select(sweep.is_flat, infinity(), abs2(sweep.length) * noise.observed(i));
      if (!kCareful && s_.has(kInnovationVar)) g.innovation_var(i) = abs2(sweep.length) * noise.observed(i);
      for (int j = 0; kVisit != kAgain && j < s_.n; ++j) add_product(g.information(j), abs2(h_size(j)), precision);
      if (kVisit != kFirst) continue;
      totals_.sds.multiply(kTidy ? select(sweep.length == 0, 1, sweep.length) : sweep.length);
      totals_.dof = totals_.dof + (kTidy ? keep(precision > 0, Real(1)) : noise.observed(i));
      require(fault, sweep.length < (kCareful ? infinity() : Float(kFastRange)), kOverflow);
      if (!kTidy) continue;
      totals_.flat_left = totals_.flat_left - keep(sweep.is_flat, Real(1));
      require(fault, has_digits(sweep, noise.sd(i) == 0, inverse), kIllConditioned);
    }
    g.update_fault = fault;
  }

  // Whether the innovation's sd is more than what cancellation left. `flags_` are those from before the row.
  JMMSE_INLINE Mask has_digits(const Sweep<kTidy>& sweep, Mask is_exact, Real inverse) {
    Real level = keep(sweep.is_flat, Real(1)), terms = 0;
    for (int k = 0; k < s_.n; ++k) terms = terms + keep((shares_(k) != 0) & (flags_(k) == level), abs2(sizes_(k)));
    Mask is_excused = (sweep.is_flat & !is_exact & everywhere(s_.smooth)) | (tolerance_ == 0);
    return is_excused | (terms * abs2(inverse * w_.limits.u) <= select(is_exact, w_.limits.u_two_thirds, kMaxLeak));
  }

  JMMSE_INLINE void check(Gains g) {
    const Limits& limits = w_.limits;
    Real fault = g.update_fault;
    square_rows(f_.L, g.variances);
    Mask fits = kCareful ? all_of(s_.n, [&](int i) INLINED { return limits.fits(g.variances(i)); })
                         : is_in_fast_range(g.variances);
    for (int i = 0; kTidy && i < s_.n; ++i) {
      Mask is_closed = all_of(i + 1, [&](int k) INLINED { return (f_.flat(k) == 0) | (f_.L(i, k) == 0); });
      g.variances(i) = select(is_closed, g.variances(i), infinity());
    }
    require(fault, fits, kOverflow);
    require(fault, leaks_little(totals_.inflation, g, s_.smooth ? kRoundoff : limits.u), kIllConditioned);
    auto cancels_little = [&](int i) INLINED { return f_.terms(i) * kLeakPerVariance <= g.variances(i); };
    if (!kCareful) require(fault, all_of(s_.n, cancels_little), kIllConditioned);
    if (s_.process_form == kDense) {
      Mask is_resolved = dot(f_.unresolved, g.information) <= 2 * kMaxSdChange;
      is_resolved = is_resolved &
                    all_of(s_.n, [&](int i) INLINED { return f_.unresolved(i) <= 2 * kMaxSdChange * g.variances(i); });
      require(fault, is_resolved | (f_.has_exact != 0), kImpreciseCovariance);
    }
    auto is_normal = [&](int i) INLINED {
      return (g.variances(i) >= limits.smallest) | (g.information(i) * g.variances(i) <= kMaxSdChange);
    };
    if (kCareful) require(fault, all_of(s_.n, is_normal), kUnderflow);
    g.update_fault = fault;
  }

  JMMSE_INLINE void put_filtered(int t, Gains g) {
    // Through the workspace, or the local memory would escape from its registers.
    Columns L = w_.later_z;
    fill(L, f_.L);
    Mask is_closed = all_of(s_.n, [&](int i) INLINED { return g.variances(i) != infinity(); });
    if (kTidy && any(!is_closed)) {
      fill(moved_, [&](int i, int j) INLINED { return keep(g.variances(i) != infinity(), L(i, j)); });
      lower_factor(moved_, spare_, turns_, flags_, 0);
      fill(L, [&](int i, int j) INLINED { return select(is_closed, L(i, j), spare_(i, j)); });
    }
    Real open_count = sum(0, s_.n, [&](int i) INLINED { return keep(g.variances(i) == infinity(), Real(1)); });
    put_covariance(w_, t, L, g.variances,
                   select(open_count > sum(0, s_.n, f_.flat), Real(-infinity()), Real(infinity())));
  }

  // moved = A L.
  JMMSE_INLINE void move(Transition transition) {
    Nonzeros nonzeros = transition.nonzeros;
    if (!nonzeros.are_few()) return multiply<kRightLower, kTidy>(transition.A, f_.L, moved_, tolerance_);
    nonzeros.multiply<kRightLower>(transition.A, f_.L, moved_);
    if (!kTidy) return;
    nonzeros.multiply<kRightLower>(magnitudes(transition.A), magnitudes(f_.L), spare_);
    fill(moved_, [&](int i, int j) INLINED { return without_residue(moved_(i, j), spare_(i, j), tolerance_); });
  }

  JMMSE_INLINE void add_up_terms(Transition transition, Spread process, Columns variances) {
    auto squares = [&](int i, int k) INLINED { return abs2(transition.A(i, k)); };
    if (transition.nonzeros.are_few())
      transition.nonzeros.multiply(squares, variances, f_.terms);
    else
      fill(f_.terms, [&](int i, int)
                         INLINED { return sum(0, s_.n, [&](int k) INLINED { return squares(i, k) * variances(k); }); });
    add(f_.terms, process.variances);
  }

  JMMSE_INLINE void predict(Transition transition, Spread process, Gains g, Link link) {
    move(transition);
    if (kVisit == kFirst) {
      Real fault = transition.fault;
      note(fault, process.fault);
      if (!kCareful) add_up_terms(transition, process, g.variances);
      g.predict_fault = fault;
      if (s_.process_form == kDense) fill(f_.unresolved, process.unresolved);
    }
    fill(f_.L, process.factor);
    if (kTidy) fill(flags_, f_.flat);
    triangularize(f_.L, moved_, flags_, Sweep<kTidy>(turns_, tolerance_), [&](int j, auto& sweep) INLINED {
      if (kTidy) f_.flat(j) = keep(sweep.is_flat, Real(1));
      if (kVisit == kLinking) sweep.apply_to_lower(link.G.column(j), link.E);
    });
  }

  Workspace& w_;
  Factor f_;
  Columns moved_;
  Turns turns_;
  Columns shares_, sizes_, flags_, spare_;
  ModelTotals totals_;
  Real tolerance_ = 0;
};

// Whether any step of the block may have a flat, vague or exact part, beside which residues must be zeroed.
JMMSE_INLINE bool needs_tidying(Workspace& w, Block block) {
  Mask needs = needs_tidying(w.factor);
  for (int t = 0; t < block.count; ++t) {
    needs = needs | (w.noises[t].has_exact != 0) | (sum(0, w.shape().n, w.processes[t].variances) > kVague);
  }
  return any(needs);
}

template <Visit kVisit>
struct CovariancePass {
  template <int N>
  using Plain = Covariances<N, kVisit, false>;
  template <int N>
  using Tidy = Covariances<N, kVisit, kCareful>;

  JMMSE_INLINE static void run(Workspace& w, Real* memory, Block block) {
    if (kCareful && needs_tidying(w, block)) return run_sized<Tidy, kFixedSize>(w.shape(), memory, block);
    run_pass<Plain>(w.shape(), memory, block);
  }
};
