// The recursion of one series' mean and its probes, over one block. See means.py.
#pragma once

JMMSE_INLINE Real with_sign_of(Real sign, Real size) { return select(sign < 0, -size, size); }

JMMSE_INLINE Float random_sign(unsigned draw) {
  constexpr unsigned kGoldenRatio = 0x9E3779B9;  // its fractional part, in 32 bits
  return draw * draw * kGoldenRatio >> 31 ? -1 : 1;
}

// How far rounding may move a mean, in standard deviations.
constexpr Float kShift = kCareful ? kMaxProbe : kMaxProbe / kFastMargin;

JMMSE_INLINE Mask is_unresolved(Spread spread) {
  return !all_of(spread.unresolved.rows, [&](int i) INLINED { return spread.unresolved(i) == 0; });
}

// Which status the rounding of the rows gives, if it is too much.
JMMSE_INLINE Real fault_of_rows(const Totals& totals) {
  return select(totals.term_sizes <= kOffsetInH * totals.y_sizes, Real(kImpreciseY), Real(kIllConditioned));
}

// The error that leaves a coordinate a third of its digits, beside exact rows. See `rounding_fault` in means.py.
JMMSE_INLINE Real third_of_digits(const Workspace& w, const Totals& totals, Real reach, Real mean, Real spread) {
  Real own_scale = kProbeMargin * larger(magnitude(mean), reach * (1 / abs2(totals.exact_cancellation)));
  return w.limits.u_third * lesser(own_scale, reach * spread);
}

// On the fast path: whether the probe is small beside these variances, or is what exact rows may leave in any case.
template <bool kExact>
JMMSE_INLINE Mask is_clearly_right(const Workspace& w, const Totals& totals, Columns reach, Columns columns,
                                   Columns variances) {
  Real few = select(totals.has_noisy != 0, kFewRoundings * w.limits.u, kMaxProbe * w.limits.u_two_thirds);
  Mask may_leave = (w.totals.has_exact != 0) & (totals.is_doubtful == 0);
  return all_of(columns.rows, [&](int i) INLINED -> Mask {
    Mask is_small = abs2(columns(i, kOfRows)) <= kShift * kShift * variances(i);
    if (!kExact) return is_small;
    Real spread = select(variances(i) == 0, 1, totals.exact_spread);
    Real allowed = lesser(few * reach(i), third_of_digits(w, totals, reach(i), columns(i, kOfMean), spread));
    return is_small | (may_leave & (magnitude(columns(i, kOfRows)) <= allowed));
  });
}

// Whether the probes in `columns` are small beside these variances.
template <bool kExact = kCareful>
JMMSE_INLINE Real rounding_fault(const Workspace& w, const Totals& totals, Columns reach, Columns columns,
                                 Columns variances) {
  if (!kCareful) return keep(!is_clearly_right<kExact>(w, totals, reach, columns, variances), Real(1));
  const Limits& limits = w.limits;
  Mask rows_hold = everywhere(true), carried_holds = rows_hold;
  Mask has_exact = totals.has_exact != 0, is_doubtful = totals.is_doubtful != 0;
  Real few = kFewRoundings * limits.u, beside_exact = select(totals.has_noisy != 0, few, limits.u_two_thirds);
  Real fades = select(has_exact, beside_exact, Real(limits.residue));
  Real spread = select(has_exact, totals.exact_spread, 1), negligible = kNegligibleRoundings * limits.u;
  for (int i = 0; i < columns.rows; ++i) {
    Real sd = square_root(variances(i)), allowed = kShift * sd;
    Real carried = larger(magnitude(columns(i, kOpposed)), magnitude(columns(i, kCarried)));
    Real by_rows = keep((sd != 0) | is_doubtful, magnitude(columns(i, kOfRows)));
    Real spare = keep(allowed > carried, allowed - carried);
    Real mean = columns(i, kOfMean), own_size = magnitude(mean) + limits.sqrt_u * reach(i);
    rows_hold = rows_hold & (by_rows <= allowed + spare + negligible * select(has_exact, reach(i), own_size));
    Real of_exact_rows = lesser(few * reach(i), third_of_digits(w, totals, reach(i), mean, spread));
    Real few_roundings = select(has_exact, of_exact_rows, few * magnitude(mean));
    Mask has_digits = carried <= third_of_digits(w, totals, reach(i), mean, select(sd == 0, 1, spread));
    Mask has_died = (sd <= fades * reach(i)) & (by_rows <= negligible * own_size);
    carried_holds = carried_holds & ((carried <= allowed + few_roundings) | (has_died & has_digits));
  }
  Real fault = 0, ill = Float(kIllConditioned);
  note(fault, !rows_hold, select(is_doubtful, Real(kImpreciseCovariance), fault_of_rows(totals)));
  note(fault, !carried_holds, select(totals.hides_variance != 0, Real(kImpreciseCovariance), ill));
  return fault;
}

// With kFirst it checks and adds up. Otherwise it leaves the history for the way back. With kExact it takes exact
// rows, as the careful path always does.
template <int N, bool kFirst, bool kExact = kCareful>
class MeanRecursion : Shaped {
 public:
  JMMSE_INLINE MeanRecursion(Workspace& w, Arena& arena, int member)
      : Shaped(w), w_(w), track_(w.tracks[member]), x_(arena.take_columns(s_.n, kTrackColumns)) {
    moved_ = arena.take_columns(s_.n, kTrackColumns), reach_ = arena.take_columns(s_.n);
    sizes_ = arena.take_columns(s_.n), rounding_ = arena.take_columns(s_.n);
  }

  JMMSE_INLINE void run(Block block) {
    fill(x_, track_.columns);
    if (kExact) fill(reach_, track_.reach);
    totals_ = track_.totals;
    totals_.chi2 = 0;  // of this block: a running sum of every step would lose digits
    for (int t = 0; t < block.count; ++t) {
      Gains g = w_.gains[t];
      if (!kFirst) fill(w_.history[t].predicted, x_);
      if (kFirst && s_.has(kReadingMean)) fill(w_.reading_mean.at(t, s_.m), inner(w_.rows[t].given, x_));
      Real fault = update(block, t, g);
      if (kFirst && !s_.is_reverse() && !s_.smooth && s_.has(kMean)) fill(w_.mean.at(t, s_.n), x_);
      if (kFirst && !(kCareful && s_.smooth)) note(fault, rounding_fault<kExact>(w_, totals_, reach_, x_, g.variances));
      if (block.goes_on(t)) predict(t, fault);
      if (block.goes_on(t) && s_.process_form == kDense) feed_hidden(w_.processes[t], block.first + t);
      if (kFirst && kCareful) note(fault, g.predict_fault);
      if (kFirst) totals_.note(block.first + t, fault);
    }
    fill(track_.columns, x_);
    if (!kFirst) return;
    if (kExact) fill(track_.reach, reach_);
    // Kahan's sum, since a block may be a single step.
    Real before = track_.totals.chi2, added = totals_.chi2 - totals_.chi2_excess;
    totals_.chi2 = before + added;
    totals_.chi2_excess = (totals_.chi2 - before) - added;
    track_.totals = totals_;
  }

 private:
  // Returns the fault.
  JMMSE_INLINE Real update(Block block, int t, Gains g) {
    Noise noise = w_.noises[t];
    Rows rows = w_.rows[t];
    Columns given = w_.y.at(t, s_.m), ys = w_.of_rows.column(0), y_sizes = w_.of_rows.column(1), mean = x_.column(0);
    Mask is_valid = everywhere(true), fits = is_valid, agrees = is_valid, is_sharp = is_valid, is_resolved = is_valid;
    auto observed = [&](int i, int = 0) INLINED { return keep(noise.observed(i) != 0, given(i)); };
    if (s_.has_dense_noise()) fill(ys, observed), fill(y_sizes, magnitudes(ys)), decorrelate(noise, ys, y_sizes);
    // See `Inherited` in means.py. The fast path takes the size of all the terms instead.
    bool passes_on = kCareful && s_.has_dense_noise();
    Columns absorbed = w_.of_rows.column(2 * passes_on), unseen = w_.of_rows.column(3 * passes_on);
    Columns of_coarse_rows = w_.of_rows.column(4 * passes_on);
    if (passes_on) clear(absorbed), clear(unseen), clear(of_coarse_rows);
    for (int i = 0; i < s_.m; ++i) {
      Real y = observed(i), y_size = magnitude(y);
      if (kCareful) is_valid = is_valid & is_finite(y), fits = fits & w_.limits.fits(y);
      if (s_.has_dense_noise()) y = ys(i), y_size = y_sizes(i);
      Columns h = rows.h.column(i), h_size = rows.size.column(i), gain = g.gain.column(i);
      auto take_in = [&](int column, Real innovation) INLINED {
        for (int j = 0; j < s_.n; ++j) add_product(x_(j, column), gain(j), innovation);
        if (!kFirst) w_.history[t].innovations(i, column) = innovation;
      };
      Real e = y - dot(h, mean), earlier_terms = dot_size(h_size, mean);
      take_in(kOfMean, e);
      if (!kFirst && s_.is_reverse()) continue;  // a gradient reads no probe on the way back
      Real terms = y_size + (kCareful ? dot_size(h_size, mean) : earlier_terms);
      Real own = w_.limits.u * (kCareful ? magnitude(observed(i)) + dot_size(rows.rounded.column(i), mean) : terms);
      Real rounding = own + kRoundoff * earlier_terms, by_rows = dot(h, x_.column(kOfRows));
      if (passes_on) rounding = rounding + unseen(i), by_rows = by_rows - absorbed(i);
      Mask is_noisy = noise.sd(i) != 0;
      Real carried = kCareful ? dot(h, x_.column(kCarried)) : by_rows;
      auto taken_by = [&](int j) INLINED { return h(j) * gain(j); };
      auto growth_of = [&](int probe, Real share) INLINED {
        return sum(0, s_.n, [&](int j) INLINED { return (taken_by(j) * h(j)) * x_(j, probe); }) -
               sum(0, s_.n, [&](int j) INLINED { return abs2(taken_by(j)); }) * share;
      };
      Real growth = growth_of(kOfRows, by_rows);
      if (kCareful && any(!is_noisy)) growth = select(is_noisy, growth, growth_of(kCarried, carried));
      if (passes_on) {
        Real left = abs2(noise.sd(i)) * g.precision(i), taken = with_sign_of(growth, (1 - left) * own);
        for (int k = i + 1; k < s_.m; ++k) {
          add_product(absorbed(k), noise.whitener(k, i), taken);
          add_product(unseen(k), magnitude(noise.whitener(k, i)), left * own);
        }
      }
      Real fed = with_sign_of(kExact || !kFirst ? growth - keep(!is_noisy, carried) : growth, rounding);
      take_in(kOfRows, (kCareful ? keep(is_noisy, fed) : fed) - by_rows);
      Real error = rounding + magnitude(by_rows);
      Mask is_coarse = is_noisy & everywhere(s_.m > 1) & (own > 2 * kMaxProbe * noise.sd(i));
      if (kCareful) {
        Real of_exact = keep(!is_noisy, fed), opposed = dot(h, x_.column(kOpposed));
        if (passes_on) opposed = opposed - of_coarse_rows(i);
        Real of_coarse = keep(is_coarse, with_sign_of(-opposed, own));
        for (int k = i + 1; passes_on && k < s_.m; ++k) add_product(of_coarse_rows(k), noise.whitener(k, i), of_coarse);
        take_in(kCarried, of_exact - carried);
        take_in(kOpposed, ((block.first + t + i) % 2 ? -of_exact : of_exact) + of_coarse - opposed);
        error = error + larger(magnitude(opposed), magnitude(carried));
      }
      if (!kFirst) continue;
      add_product(totals_.chi2, g.precision(i) * e, e);
      add_product(totals_.chi2_of_rounding, g.precision(i) * error, error);
      Mask moves_state = is_noisy & (kCareful ? g.innovation_var(i) > abs2(noise.sd(i)) : is_noisy);
      is_sharp = is_sharp & !(moves_state & (g.precision(i) * rounding * rounding > kShift * kShift));
      if (!kCareful) is_sharp = is_sharp & !is_coarse;
      if (has_dense_covariance(s_)) is_resolved = is_resolved & !(g.precision(i) * carried * carried > kShift * kShift);
      if (kExact) totals_.has_noisy = larger(keep(is_noisy, noise.observed(i)), totals_.has_noisy);
      if (kExact && any(!is_noisy)) note_exact_row(!is_noisy, h_size, gain, terms, g.precision(i));
      if (!kCareful) continue;
      totals_.y_sizes = totals_.y_sizes + keep(is_noisy, y_size);
      totals_.term_sizes = totals_.term_sizes + keep(is_noisy, terms);
      Real agreement = lesser(w_.limits.zero * (block.first + t + 1), w_.limits.sqrt_u);
      Mask is_redundant = !is_noisy & (g.innovation_var(i) == 0);
      agrees = agrees & !(is_redundant & (magnitude(e) > agreement * (terms + dot(h_size, reach_))));
    }
    // See `reached` in means.py.
    for (int j = 0; kExact && j < s_.n; ++j)
      reach_(j) = keep(is_finite(g.variances(j)), larger(magnitude(mean(j)), reach_(j)));
    is_resolved = is_resolved | (totals_.hides_variance == 0);
    if (!kCareful || !kFirst) return keep(!(is_sharp & is_resolved), Real(1));
    fits = fits & w_.limits.fits(totals_.chi2 + track_.totals.chi2);
    Real fault = g.update_fault;
    require(fault, is_valid, kInvalidY);
    require(fault, fits & all_of(s_.n, [&](int j) INLINED { return w_.limits.fits(mean(j)); }), kOverflow);
    require(fault, agrees, kContradictory);
    note(fault, !is_sharp, fault_of_rows(totals_));
    require(fault, is_resolved, kImpreciseCovariance);
    return fault;
  }

  JMMSE_INLINE void note_exact_row(Mask is_exact, Columns h_size, Columns gain, Real terms, Real precision) {
    totals_.exact_cancellation = larger(keep(is_exact, dot_size(h_size, gain)), totals_.exact_cancellation);
    Mask moves_reach = kCareful ? is_exact : is_exact & (precision > 0);
    for (int j = 0; j < s_.n; ++j) reach_(j) = larger(keep(moves_reach, magnitude(gain(j)) * terms), reach_(j));
    Real spread = inverse_square_root(larger(precision * terms * terms, 1));
    Mask is_least = (spread < totals_.exact_spread) | (totals_.exact_spread == 0);
    totals_.exact_spread = select(is_exact & (precision > 0) & is_least, spread, totals_.exact_spread);
    totals_.has_exact = select(is_exact, 1, totals_.has_exact);
  }

  JMMSE_INLINE void predict(int t, Real& fault) {
    Transition transition = w_.transitions[t];
    fill(sizes_, [&](int j, int) INLINED { return magnitude(x_(j, kOfMean)); });
    transition.bound_rounding(sizes_, rounding_);
    transition.move(x_, moved_);
    fill(x_, moved_);
    if (s_.has(kDrift)) {
      Columns drift = w_.drift.at(t, s_.n);
      for (int j = 0; j < s_.n; ++j) {
        x_(j, kOfMean) = x_(j, kOfMean) + drift(j);
        add_product(rounding_(j), magnitude(drift(j)), w_.limits.u);
        if (kCareful) require(fault, is_finite(drift(j)), kInvalidTransition);
      }
    }
    for (int j = 0; kCareful && j < s_.n; ++j) reach_(j) = larger(rounding_(j) * (1 / w_.limits.u), reach_(j));
    Mask is_rounded = transition.is_rounded != 0;
    if (any(is_rounded)) feed_opposed(is_rounded, w_.gains[t].lasting);
    add(x_.column(kCarried), [&](int j, int) INLINED { return with_sign_of(x_(j, kCarried), rounding_(j)); });
  }

  JMMSE_INLINE void feed_opposed(Mask is_rounded, Columns lasting) {
    Real lasting_error = dot(lasting, x_.column(kOpposed));
    for (int j = 0; j < s_.n; ++j) {
      // On the fast path two probes share a column, and so the rounding.
      if (!kCareful) rounding_(j) = select(is_rounded, rounding_(j) * Float(0.5), rounding_(j));
      Real fed = with_sign_of(lasting(j), with_sign_of(lasting_error, rounding_(j)));
      x_(j, kOpposed) = x_(j, kOpposed) + keep(is_rounded, fed);
    }
  }

  // See `with_hidden` in means.py.
  JMMSE_INLINE void feed_hidden(Spread process, int step) {
    Mask has_exact = w_.totals.has_exact != 0, is_doubtful = has_exact & (process.is_doubtful != 0);
    Mask hides = is_unresolved(process) & (is_doubtful | !has_exact);
    if (!any(hides)) return;
    for (int j = 0; j < s_.n; ++j) {
      Real hidden = kProbeOfUnresolved * process.unresolved(j);
      add_product(x_(j, kCarried), Real(random_sign(unsigned(step) * s_.n + j)), keep(hides, hidden));
      add_product(x_(j, kOfRows), Real(2 * random_sign(step)), keep(is_doubtful, hidden));
    }
    totals_.hides_variance = select(hides, 1, totals_.hides_variance);
    totals_.is_doubtful = select(is_doubtful, 1, totals_.is_doubtful);
  }

  Workspace& w_;
  Track track_;
  Columns x_, moved_, reach_, sizes_, rounding_;
  Totals totals_;
};

template <int N>
using FirstMeans = MeanRecursion<N, true>;
template <int N>
using FirstExactMeans = MeanRecursion<N, true, true>;
template <int N>
using MeansAgain = MeanRecursion<N, false>;
