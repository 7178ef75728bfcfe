// The recursion of the covariance over one block. See covariances.py, and recursion.py for the checks.
#pragma once

// Writes the covariance of step t. L is its lower triangular factor, and is overwritten. `flat` may be empty.
JMMSE_OUTLINE void put_covariance(Workspace& w, int t, Columns L, Columns flat, Columns variances) {
  const Shape& s = w.shape();
  int n = L.rows;
  Columns cov = w.covariances.at(t, n, n * s.has(kCov)), log_scale{w.staging, n, 1, n};
  if (s.has(kCov)) multiply<kLeftLower>(L, transposed(L), cov);
  clear(log_scale);
  if (any(has_any(flat))) {
    fill(cov, [&](int i, int j) INLINED {
      return select(is_finite(variances(i) + variances(j)), cov(i, j), i == j ? infinity() : 0);
    });
    reduce(L, flat, log_scale, w.limits.zero);
  }
  if (s.has(kPosteriorFactor)) fill(w.factors.at(t, n, n), transposed(L));
  if (s.has(kLogScale)) fill(w.log_scales.at(t, n), log_scale);
}

// Adds a step to the inflation of recursion.py, and returns whether roundings of `u` still leak little.
template <bool kTidy>
JMMSE_INLINE Mask leaks_little(Real& inflation, Gains g, Float u) {
  inflation = inflation + sum(0, g.variances.rows, [&](int i) INLINED {
                return g.information(i) * (kTidy ? keep(is_finite(g.variances(i)), g.variances(i)) : g.variances(i));
              });
  return inflation * (u * u) <= (kCareful ? kMaxLeak : kMaxLeak / (kFastMargin * kFastMargin));
}

// See tolerance_for in covariances.py. The fast path takes no vague variance.
JMMSE_INLINE Mask needs_tidying(Factor f) {
  if (!kCareful) return has_any(f.flat) | (f.has_exact != 0);
  Real variance = sum(0, f.L.cols, [&](int j) INLINED { return dot(f.L.column(j), f.L.column(j), j); });
  return (f.has_exact != 0) | has_any(f.flat) | has_any(f.ignored) | (variance > kVague);
}

JMMSE_INLINE Tolerance tolerance_where(const Workspace& w, Mask is_needed) {
  return {keep(is_needed, Real(w.limits.residue)), w.limits.zero};
}

// On its first visit to a block it checks and adds up. On the way back it leaves what the smoother needs.
enum Visit { kFirst, kAgain, kLinking };

template <int N, Visit kVisit, bool kTidy>
class Covariances : Shaped {
 public:
  JMMSE_INLINE Covariances(Workspace& w, Arena& arena)
      : Shaped(w), w_(w), f_(s_, arena), moved_(arena.take_columns(s_.n, s_.n)), turns_(arena, s_.n) {
    shares_ = arena.take_columns(s_.n), sizes_ = arena.take_columns(s_.n), flags_ = arena.take_columns(s_.n),
    spare_ = arena.take_columns(s_.n, s_.n), finite_ = arena.take_columns(s_.n);
    shown_ = arena.take_columns(s_.n * kTidy);
  }

  JMMSE_INLINE void run(Block block) {
    f_.copy(w_.factor);
    clear(flags_);
    w_.totals.has_flat = kTidy ? keep(has_any(f_.flat), Real(1)) : 0;
    for (int t = 0; kVisit == kFirst && t < (noise_varies(s_) ? block.count : 1); ++t)
      w_.totals.has_exact = larger(w_.totals.has_exact, w_.noises[t].has_exact);
    totals_ = w_.totals;
    watches_exact_rows_ = !kCareful && kVisit == kFirst && w_.may_have_exact_rows();
    follows_lasting_ = kVisit != kAgain && (s_.varies(kTransition) || any(w_.transitions[0].is_rounded != 0));
    for (int t = 0; t < block.count; ++t) {
      Gains g = w_.gains[t];
      Link link = w_.links[kVisit == kFirst ? 0 : t];
      if (kTidy) set_tolerance(w_.noises[t]);
      if (kVisit == kLinking || (kTidy && kVisit == kAgain)) fill(link.basis, f_.L);
      if (kVisit == kLinking) set_identity(link.E);
      if (kTidy && kVisit != kFirst) fill(link.flat, f_.flat), clear(link.E_flat);
      if (kVisit == kFirst && (s_.has(kReadingVar) || s_.has(kReadingCov))) put_readings(t, w_.rows[t].given);
      update(w_.noises[t], w_.rows[t], g, link);
      if (kVisit == kFirst) check(t, g);
      if (kTidy && kVisit == kLinking && reads_filtered_means(s_)) find_variances(g);
      if (kVisit == kFirst && !s_.smooth && puts_covariances(s_)) put_filtered(t, g);
      if (kTidy && kVisit == kFirst && s_.smooth && !block.goes_on(t)) {
        Mask is_resolved = all_of(s_.n, [&](int k) INLINED { return shown_(k) == f_.flat(k); });
        require(g.update_fault, is_resolved, kIllConditioned);
      }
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
    if (keeps_exact_zeros(s_)) f_.has_exact = larger(f_.has_exact, noise.has_exact);
    tolerance_ = tolerance_where(w_, needs_tidying(f_));
  }

  // Sets the row's share in each column, and with kTidy the size of its terms. See `shares_of` in covariances.py.
  template <class Size>
  JMMSE_INLINE Real find_shares(Columns h, Size size, Columns correlated, Mask is_exact) {
    Real largest = 0;
    Tolerance tolerance = tolerance_.loosened(is_exact & (tolerance_.finite != 0));
    for (int k = 0; k < s_.n; ++k) {
      shares_(k) = dot(h, f_.L.column(k), k);
      if (!kTidy) continue;
      sizes_(k) = sum(k, s_.n, [&](int j) INLINED { return size(j) * magnitude(f_.L(j, k)); });
      if (s_.has_dense_noise() && any(f_.flat(k) != 0)) {
        Real own_size = sum(k, s_.n, [&](int j) INLINED { return magnitude(correlated(j) * f_.L(j, k)); });
        shares_(k) = select(f_.flat(k) != 0, dot(correlated, f_.L.column(k), k), shares_(k));
        sizes_(k) = select(f_.flat(k) != 0, own_size, sizes_(k));
      }
      shares_(k) = without_residue(shares_(k), sizes_(k), tolerance.of(f_.flat(k) != 0));
      if (any(f_.flat(k) != 0))
        largest = larger(keep(f_.flat(k) != 0, ratio_or_zero(magnitude(shares_(k)), sizes_(k))), largest);
    }
    Mask is_faint = largest <= w_.limits.faint;
    for (int k = 0; kTidy && k < s_.n; ++k) shares_(k) = keep((f_.flat(k) == 0) | !is_faint, shares_(k));
    return keep(is_faint, largest);
  }

  // The covariance of Hx. A reading that a flat column enters is open.
  JMMSE_INLINE void put_readings(int t, Columns H) {
    Columns shares{w_.staging, s_.n, s_.m, s_.n}, variances = w_.of_rows.column(0);
    for (int i = 0; i < s_.m; ++i) {
      find_shares(H.column(i), [&](int j) INLINED { return magnitude(H(j, i)); }, H.column(i), everywhere(false));
      Mask is_open = !all_of(s_.n * kTidy, [&](int k) INLINED { return (f_.flat(k) == 0) | (shares_(k) == 0); });
      variances(i) = select(is_open, infinity(), dot(shares_, shares_));
      if (watches_exact_rows_) {
        Mask holds = is_open | is_clear(f_, H.column(i), variances(i), everywhere(false));
        require(totals_.retry, holds | (totals_.has_exact == 0), kIllConditioned);
      }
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
      Real faint = find_shares(h, h_size, rows.correlated.column(i), noise.sd(i) == 0);
      if (kTidy) fill(flags_, f_.flat);
      Sweep<kTidy> sweep(turns_, tolerance_);
      sweep.plan(noise.sd(i), shares_, f_.flat);
      Real inverse = kTidy ? ratio_or_zero(1, sweep.length) : 1 / sweep.length;
      auto find_gain = [&](Columns columns, Columns gain) INLINED {
        sweep.apply_to_lower(gain, columns);
        for (int j = 0; j < s_.n; ++j) gain(j) = gain(j) * inverse;
      };
      find_gain(f_.L, gain);
      if (kVisit == kLinking) find_gain(link.E, link.z_gain.column(i));
      if (follows_lasting_) lasting_through_row(h, gain);

      Real precision = kTidy ? keep(!sweep.is_flat, inverse * inverse) : inverse * inverse;
      g.precision(i) = precision = precision * noise.observed(i);
      if (kCareful || s_.has(kInnovationVar))
        g.innovation_var(i) = select(sweep.is_flat, infinity(), abs2(sweep.length) * noise.observed(i));
      for (int j = 0; kVisit != kAgain && j < s_.n; ++j) add_product(g.information(j), abs2(h_size(j)), precision);
      if (kCareful && kTidy) {
        Real at_most = select(noise.sd(i) == 0, precision, 1 / abs2(noise.sd(i)));
        add(f_.ignored, [&](int j, int) INLINED { return abs2(faint * h_size(j)) * at_most; });
      }
      if (kVisit != kFirst) continue;
      totals_.sds.multiply(kTidy ? select(sweep.length == 0, 1, sweep.length) : sweep.length);
      totals_.dof = totals_.dof + (kTidy ? keep(precision > 0, Real(1)) : noise.observed(i));
      require(fault, sweep.length < (kCareful ? infinity() : Float(kFastRange)), kOverflow);
      if (!kCareful && (kTidy || watches_exact_rows_)) {
        Mask is_ordinary = (totals_.has_exact == 0) & !sweep.is_flat;
        require(fault, is_ordinary | is_clear(f_, h_size, abs2(sweep.length), sweep.is_flat), kIllConditioned);
      }
      if (!kTidy) continue;
      if (!kCareful && any(sweep.is_flat)) {  // only a diffuse row can raise a finite variance
        split_variances(f_.L, f_.flat, finite_, sizes_);
        raise_peaks(f_, [&](int j) INLINED { return keep(sweep.is_flat, finite_(j)); });
      }
      totals_.flat_left = totals_.flat_left - keep(sweep.is_flat, Real(1));
      totals_.log_rescale = totals_.log_rescale + keep(sweep.is_flat, sweep.flag - 1);
      if (kCareful) require(fault, has_digits(sweep, noise.sd(i) == 0, inverse), kIllConditioned);
    }
    g.update_fault = fault;
    if (follows_lasting_) fill(g.lasting, f_.lasting);
  }

  // Whether the innovation's sd is more than what cancellation left. `flags_` are those from before the row.
  JMMSE_INLINE Mask has_digits(const Sweep<kTidy>& sweep, Mask is_exact, Real inverse) {
    Real terms = sum(0, s_.n, [&](int k) INLINED {
      return keep((shares_(k) != 0) & ((flags_(k) != 0) | !sweep.is_flat), abs2(sizes_(k)));
    });
    Mask is_excused = (sweep.is_flat & !is_exact & everywhere(s_.smooth)) | (tolerance_.finite == 0);
    return is_excused | (terms * abs2(inverse * w_.limits.u) <= select(is_exact, w_.limits.u_two_thirds, kMaxLeak));
  }

  // With kTidy, it leaves their flat parts in `sizes_`.
  JMMSE_INLINE void find_variances(Gains g) {
    fill(shown_, f_.flat);
    for (int k = 0; kCareful && kTidy && k < s_.n && any(has_any(f_.ignored)); ++k) {
      Real leak = sum(k, s_.n, [&](int j) INLINED { return f_.ignored(j) * abs2(f_.L(j, k)); });
      shown_(k) = select((f_.flat(k) == 0) & (leak > kMaxLeak), 1 - kLogPiOverPower / 2, f_.flat(k));
    }
    kTidy ? split_variances(f_.L, shown_, finite_, sizes_) : square_rows(f_.L, finite_);
    fill(g.variances,
         [&](int i, int) INLINED { return kTidy ? select(sizes_(i) == 0, finite_(i), infinity()) : finite_(i); });
  }

  JMMSE_INLINE void check(int t, Gains g) {
    const Limits& limits = w_.limits;
    Real fault = g.update_fault;
    Columns of_flat = sizes_;
    find_variances(g);
    auto fits = [&](int i) INLINED -> Mask {
      if (!kCareful) return finite_(i) < Float(kFastRange);
      return kTidy ? limits.fits(finite_(i)) & is_finite(of_flat(i)) : limits.fits(finite_(i));
    };
    require(fault, all_of(s_.n, fits), kOverflow);
    require(fault, leaks_little<kTidy>(totals_.inflation, g, s_.smooth ? kRoundoff : limits.u), kIllConditioned);
    Mask has_exact = totals_.has_exact != 0;
    if (!kCareful) require(fault, cancels_little(s_, f_, w_.rows[t], g, has_exact, shares_), kIllConditioned);
    if (watches_exact_rows_) require(fault, has_room_to_die(f_) | !has_exact, kIllConditioned);
    if (!kCareful && kTidy) require(fault, is_clearly_flat(f_, of_flat), kIllConditioned);
    if (s_.process_form == kDense) require(fault, is_resolved(t, g), kImpreciseCovariance);
    auto is_normal = [&](int i) INLINED {
      return (g.variances(i) >= limits.smallest) | (g.information(i) * g.variances(i) <= kMaxSdChange);
    };
    if (kCareful) require(fault, all_of(s_.n, is_normal), kUnderflow);
    g.update_fault = fault;
  }

  // See `is_resolved` in covariances.py. The first bound takes no n².
  JMMSE_INLINE Mask is_resolved(int t, Gains g) {
    Mask is_exact = (kCareful ? f_.has_exact : totals_.has_exact) != 0;
    auto is_small = [&](Real seen, Columns left) INLINED -> Mask {
      Mask holds = all_of(s_.n, [&](int i) INLINED { return left(i) <= 2 * kMaxSdChange * g.variances(i); });
      return (seen <= 2 * kMaxSdChange) & (holds | is_exact);
    };
    Mask clearly = is_small(dot(f_.unresolved, g.information), f_.unresolved);
    auto counts = [&](int i) INLINED { return (g.innovation_var(i) != 0) | (w_.noises[t].observed(i) == 0); };
    if (!kCareful || !any(!(clearly & all_of(s_.m, counts)))) return clearly;
    Columns hidden = moved_.column(0), left = spare_.column(0);
    Real seen = 0;
    Mask misses_variance = everywhere(false);
    clear(left);
    for (int k = 0; k < s_.n; ++k) {
      fill(hidden, [&](int j, int) INLINED { return j == k ? square_root(f_.unresolved(k)) : 0; });
      for (int i = 0; i < s_.m; ++i) {
        Real share = dot(w_.rows[t].h.column(i), hidden), terms = dot_size(w_.rows[t].size.column(i), hidden);
        misses_variance = misses_variance | ((!counts(i)) & (magnitude(share) > w_.limits.zero * terms));
        add_product(seen, share * share, g.precision(i));
        add(hidden, [&](int j, int) INLINED { return -(g.gain(j, i) * share); });
      }
      add(left, [&](int j, int) INLINED { return abs2(hidden(j)); });
    }
    totals_.log_rescale = select(misses_variance, not_a_number(), totals_.log_rescale);
    return clearly | is_small(seen, left);
  }

  JMMSE_INLINE void put_filtered(int t, Gains g) {
    // Through the workspace, or the local memory would escape from its registers.
    Columns flat{w_.later_flat.data, s_.n * kTidy, 1, s_.n};
    fill(w_.later_z, f_.L), fill(flat, shown_);
    put_covariance(w_, t, w_.later_z, flat, g.variances);
  }

  JMMSE_INLINE void predict(Transition transition, Spread process, Gains g, Link link) {
    Tolerance tolerance = tolerance_.loosened(f_.has_exact != 0);
    transition.move_factor<kTidy>(f_.L, f_.flat, moved_, spare_, tolerance);
    fill(f_.L, process.factor);
    if (kTidy) fill(flags_, f_.flat), clear(f_.flat);
    triangularize(f_.L, f_.flat, moved_, flags_, Sweep<kTidy>(turns_, tolerance), [&](int j, auto& sweep) INLINED {
      if (kVisit == kLinking) sweep.apply_to_lower(link.G.column(j), link.E);
    });
    if (kTidy && kVisit == kLinking) fill(link.E_flat, flags_);
    if (kTidy)
      rescale(f_.L, f_.flat, [&](int j, Real factor) INLINED {
        for (int i = 0; kVisit == kLinking && i < s_.n; ++i) link.G(i, j) = link.G(i, j) * factor;
      });
    if (follows_lasting_) lasting_through_transition(transition);
    if (kVisit == kFirst) check_prediction(transition, process, g);
  }

  // See `lasting_through_rows` in covariances.py.
  JMMSE_INLINE void lasting_through_row(Columns h, Columns gain) {
    Real corrected = dot(gain, f_.lasting);
    add(f_.lasting, [&](int j, int) INLINED { return -(h(j) * corrected); });
  }

  JMMSE_INLINE void lasting_through_transition(Transition transition) {
    transition.pull_back_slope(f_.lasting, shares_);
    Real scale = ratio_or_zero(1, sum(0, s_.n, [&](int j) INLINED { return magnitude(f_.lasting(j)); }));
    fill(f_.lasting, [&](int j, int) INLINED { return f_.lasting(j) * scale + kRoundoff; });
  }

  JMMSE_INLINE void check_prediction(Transition transition, Spread process, Gains g) {
    Real fault = transition.fault;
    note(fault, process.fault);
    for (int j = 0; kCareful && kTidy && j < s_.n; ++j)
      totals_.flat_when_rescaled = larger(totals_.flat_when_rescaled, keep(is_rescaled(f_.flat(j)), totals_.flat_left));
    if (!kCareful) {
      transition.move_variances(finite_, f_.terms);
      add(f_.terms, process.variances), raise_peaks(f_, f_.terms);
    }
    if (s_.process_form == kDense) fill(f_.unresolved, [&](int i, int) INLINED { return abs2(process.unresolved(i)); });
    if (s_.has(kAdded) && any(has_any(process.added))) {
      Columns predicted = shares_;
      split_variances(f_.L, f_.flat, predicted, sizes_);
      auto is_slight = [&](int i)
                           INLINED { return process.added(i) <= w_.limits.sqrt_u * (predicted(i) + finite_(i)); };
      require(fault, all_of(s_.n, is_slight), kInvalidProcessNoise);
    }
    g.predict_fault = fault;
  }

  Workspace& w_;
  Factor f_;
  Columns moved_;
  Turns turns_;
  Columns shares_, sizes_, flags_, spare_;
  Columns shown_;   // the flags of the filtered columns, as the results have them
  Columns finite_;  // the filtered variances, without the flat columns
  ModelTotals totals_;
  Tolerance tolerance_;
  bool watches_exact_rows_, follows_lasting_;
};

// Whether any step of the block may have a flat, vague or exact part, beside which residues must be zeroed.
JMMSE_INLINE bool needs_tidying(Workspace& w, Block block) {
  Mask needs = needs_tidying(w.factor);
  for (int t = 0; keeps_exact_zeros(w.shape()) && t < block.count; ++t) {
    needs = needs | (w.noises[t].has_exact != 0);
    if (kCareful) needs = needs | (sum(0, w.shape().n, w.processes[t].variances) > kVague);
  }
  return any(needs);
}

template <Visit kVisit>
struct CovariancePass {
  template <int N>
  using Plain = Covariances<N, kVisit, false>;
  template <int N>
  using Tidy = Covariances<N, kVisit, true>;

  JMMSE_INLINE static void run(Workspace& w, Real* memory, Block block) {
    if (needs_tidying(w, block)) return run_sized<Tidy, kFixedSize>(w.shape(), memory, block);
    run_pass<Plain>(w.shape(), memory, block);
  }
};
