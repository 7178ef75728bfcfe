// A group of lanes from its inputs to its results. See recursion.py.
//
// Each lane has one model, and a bundle of series that share it. For each block of steps the covariances come first,
// and then the means of each series in turn.
//
// The device supplies `unrolled`, `any`, `Shaped`, which gives a class the shape as s_, the types Real and Mask, and a
// Group. It says up to what n the passes have copies of their own, kUnrolledSizes, and gives the n of a build that
// serves only one, kFixedSize, or else 0.
#pragma once

// clang-format off
#include "checkpoints.h"
#include "flat.h"
#include "inputs.h"
#include "fast_checks.h"
#include "covariances.h"
#include "means.h"
#include "smoother.h"
#include "cotangents.h"
#include "curvature.h"
#include "gradient.h"
#include "states_gradient.h"
#include "prior_gradient.h"
// clang-format on

class Recursion : Shaped {
 public:
  // In Reals.
  JMMSE_INLINE static Count workspace_size(const Shape& shape) { return Workspace(shape, nowhere).arena.used(); }

  JMMSE_INLINE Recursion(const Shape& shape, int steps, Real* memory, Checkpoints checkpoints, Group& group)
      : Shaped{shape}, steps_(steps), memory_(memory), w_(shape, memory), saved_(checkpoints), group_(group) {}

  JMMSE_INLINE void run() {
    start();
    for (int index = 0; index < count_blocks(s_, steps_) && is_worth_it(); ++index) forwards(index);
    if (s_.goes_back()) turn_round();
    for (int index = count_blocks(s_, steps_) - 1; s_.goes_back() && index >= 0 && is_worth_it(); --index)
      backwards(index);
    for_each_member([&](int member) INLINED { finish(member); });
  }

 private:
  JMMSE_INLINE bool is_worth_it() const { return kCareful || any(w_.totals.retry == 0); }

  template <class F>
  JMMSE_INLINE void for_each_member(F body) {
    for (int member = 0; member < s_.bundle; ++member) {
      if (group_.go_to(member)) body(member);
    }
    group_.go_to_model();
  }

  JMMSE_OUTLINE void start() {
    Inputs(w_, group_).load_prior(steps_);
    for_each_member([&](int member) INLINED {
      Track track = w_.tracks[member];
      clear(track.columns);
      group_.load(kPriorMean, track.columns.data);
      Real fault = w_.prior.fault;
      for (int i = 0; i < s_.n; ++i) {
        track.columns(i, kCarried) = kProbeOfUnresolved * w_.prior.unresolved(i);
        track.reach(i) = magnitude(track.columns(i));
        require(fault, is_finite(track.columns(i)), kInvalidPrior);
      }
      clear(w_.z_bars[member].mean), clear(w_.z_bars[member].covariance);
      track.totals = Totals();
      track.totals.hides_variance = keep(is_unresolved(w_.prior), Real(1));
      track.totals.note(0, fault);
    });
  }

  JMMSE_OUTLINE void load_model(Block block, bool first) { Inputs(w_, group_).load(block, first); }

  JMMSE_INLINE void load_data(Block block) {
    group_.load(kY, w_.y.steps.data, block);
    if (s_.has(kDrift)) group_.load(kDrift, w_.drift.steps.data, block);
  }

  JMMSE_INLINE void load_state_bars(Block block) {
    auto load = [&](Slot slot, Timeline bar) INLINED {
      if (s_.has(slot)) group_.load(slot, bar.steps.data, block);
    };
    load(kMeanBar, w_.mean_bar), load(kVarBar, w_.var_bar), load(kCovBar, w_.cov_bar);
    load(kReadingMeanBar, w_.reading_mean_bar), load(kReadingVarBar, w_.reading_var_bar);
    load(kReadingCovBar, w_.reading_cov_bar);
  }

  JMMSE_OUTLINE void forwards(int index) {
    Block block(s_, steps_, index);
    bool is_final = !s_.goes_back();
    load_model(block, index == 0);
    if (!is_final) saved_.factor<kSave>(index, w_.factor);
    if (reads_smoothed_states(s_)) carry_z_bars(index);
    CovariancePass<kFirst>::run(w_, memory_, block);
    store_gains(kInnovationVar, &Gains::innovation_var, block);
    if (is_final) store_covariances(block);
    for_each_member([&](int member) INLINED {
      load_data(block);
      if (!is_final) saved_.means<kSave>(index, member, w_.tracks[member].columns);
      if (!kCareful && w_.may_have_exact_rows())
        run_sized<FirstExactMeans, kFixedSize>(s_, memory_, block, member);
      else
        run_pass<FirstMeans>(s_, memory_, block, member);
      if (!is_final) return;
      group_.store(kMean, w_.mean.steps.data, block);
      group_.store(kReadingMean, w_.reading_mean.steps.data, block);
    });
  }

  // Takes the cotangents of z through a block, and leaves the factor as it was.
  JMMSE_OUTLINE void carry_z_bars(int index) {
    Block block(s_, steps_, index);
    CovariancePass<kLinking>::run(w_, memory_, block);
    saved_.factor<kRestore>(index, w_.factor);
    for_each_member([&](int member) INLINED {
      load_state_bars(block);
      saved_.z_bar<kSave>(index, member, w_.z_bars[member]);
      run_pass<CotangentsOfZ>(s_, memory_, block, member);
    });
  }

  JMMSE_OUTLINE void turn_round() {
    group_.turn_round();
    set_identity(w_.later_z), fill(w_.later_flat, w_.factor.flat);
    if (!kCareful && s_.smooth) w_.totals.retry = w_.totals.retry + w_.totals.flat_left;
    clear(w_.curvature), clear(w_.curvature_root), clear(w_.peak_curvature), clear(w_.response);
    w_.totals.inflation = 0;
    for_each_member([&](int member) INLINED {
      Track track = w_.tracks[member];
      clear(track.z), clear(track.r);
      if (reads_states(s_)) {
        StateBar bar = w_.state_bars[member];
        clear(bar.mean), clear(bar.z_mean), clear(bar.covariance), clear(bar.z_cross), clear(bar.response);
        set_identity(bar.z_covariance), bar.reads_open = 0;
      }
    });
  }

  JMMSE_OUTLINE void backwards(int index) {
    Block block(s_, steps_, index);
    load_model(block, false);
    saved_.factor<kRestore>(index, w_.factor);
    is_linked(s_) ? CovariancePass<kLinking>::run(w_, memory_, block) : CovariancePass<kAgain>::run(w_, memory_, block);
    if (moves_matrices(s_) && any(w_.totals.has_flat != 0)) {
      for (int t = block.count - 1; t >= 0; --t) find_open(w_.links[t], w_.later_flat);
    }
    if (reads_evidence(s_)) run_pass<ModelGradient>(s_, memory_, block);
    if (!s_.is_reverse()) {
      if (keeps_exact_zeros(s_) &&
          any(kCareful ? w_.totals.flat_left * w_.totals.has_flat > 0 : w_.totals.has_exact != 0))
        run_sized<TidiedCovariances, kFixedSize>(s_, memory_, block);
      else
        run_pass<DeterminedCovariances>(s_, memory_, block);
      store_covariances(block);
    }
    for_each_member([&](int member) INLINED {
      load_data(block);
      saved_.means<kRestore>(index, member, w_.tracks[member].columns);
      run_pass<MeansAgain>(s_, memory_, block, member);
      if (s_.is_reverse()) return pull_back(index, member);
      run_pass<SmoothedMeans>(s_, memory_, block, member);
      group_.store(kMean, w_.mean.steps.data, block);
    });
  }

  JMMSE_OUTLINE void pull_back(int index, int member) {
    Block block(s_, steps_, index);
    Real normalizer_bar = 0, chi2_bar = 0;
    if (s_.has(kLogEvidenceBar)) group_.load(kLogEvidenceBar, &normalizer_bar);  // see native.py
    if (s_.has(kChi2Bar)) group_.load(kChi2Bar, &chi2_bar);
    Weights weights{-2 * chi2_bar, normalizer_bar};
    Cotangents c = w_.cotangents[member];
    const Timeline bars[] = {c.H, c.y, c.noise, c.transition, c.process, c.drift};  // in the order of their slots
    bool is_last = !block.goes_on(block.count - 1);
    for (int i = 0; i <= kDriftBar - kHBar; ++i) {
      if (bars[i].steps.stride || is_last) clear(bars[i].steps.columns(0, bars[i].steps.stride ? block.count : 1));
    }
    if (reads_evidence(s_) || reads_smoothed_means(s_)) {
      run_pass<SeriesGradient>(s_, memory_, block, member, static_cast<const Weights*>(&weights));
    }
    if (reads_states(s_)) pull_back_states(index, member);
    if (index == 0 && s_.has(kNoiseBar) && sums_decorrelated_noise(s_))
      undo_on_both_sides(w_.noises[0], c.noise.at(0, s_.m, s_.m));
    for (int i = 0; i <= kDriftBar - kHBar; ++i) {
      Slot slot = Slot(kHBar + i);
      if (!s_.has(slot) || (!bars[i].steps.stride && block.first != 0)) continue;
      bool is_of_factor = slot == kProcessBar && s_.process_form == kFactor;
      group_.store(slot, is_of_factor ? through_factor(bars[i], block) : bars[i].steps.data, block);
    }
    if (index == 0) PriorGradient(w_, member, weights).store(group_);
  }

  // The cotangent of the caller's factor F, from W, that of F Fᵀ. See `Series` in problem.py.
  JMMSE_OUTLINE Real* through_factor(Timeline of_covariance, Block block) {
    Arena arena(w_.staging);
    Timeline given(s_, arena, kProcess), bar(s_, arena, kProcessBar);
    group_.load(kProcess, given.steps.data, block);
    for (int t = 0; t < (s_.varies(kProcessBar) ? block.count : 1); ++t) {
      Columns F = given.at(t, s_.process_cols, s_.n), W = of_covariance.at(t, s_.n, s_.n);
      fill(F, [&](int j, int k) INLINED { return keep(is_finite(F(j, k)), F(j, k)); });  // the last may be anything
      fill(bar.at(t, s_.process_cols, s_.n), [&](int j, int i) INLINED {
        return sum(0, s_.n, [&](int k) INLINED { return F(j, k) * (W(k, i) + W(i, k)); });
      });
    }
    return bar.steps.data;
  }

  JMMSE_INLINE void pull_back_states(int index, int member) {
    Block block(s_, steps_, index);
    load_state_bars(block);
    if (s_.smooth) {
      saved_.z_bar<kRestore>(index, member, w_.z_bars[member]);
      run_pass<CotangentsOfZ>(s_, memory_, block, member);
    }
    if (reads_smoothed_means(s_)) run_pass<SmoothedMeansGradient>(s_, memory_, block, member);
    // The compiler makes nothing of a fixed n in so long a pass, so it has no copies.
    if (pulls_back_covariances(s_)) run_sized<CovariancesGradient, kFixedSize>(s_, memory_, block, member);
  }

  JMMSE_OUTLINE void store_gains(Slot slot, Columns Gains::* field, Block block) {
    if (!s_.has(slot)) return;
    int entries = (w_.gains[0].*field).rows;
    for (int t = 0; t < block.count; ++t) fill(Columns{w_.staging + t * entries, entries, 1, 0}, w_.gains[t].*field);
    group_.store(slot, w_.staging, block);
  }

  JMMSE_INLINE void store_covariances(Block block) {
    store_gains(kVar, &Gains::variances, block);
    group_.store(kPosteriorFactor, w_.factors.steps.data, block);
    group_.store(kLogScale, w_.log_scales.steps.data, block);
    group_.store(kCov, w_.covariances.steps.data, block);
    group_.store(kReadingVar, w_.reading_var.steps.data, block);
    group_.store(kReadingCov, w_.reading_cov.steps.data, block);
  }

  JMMSE_OUTLINE void finish(int member) {
    Totals totals = w_.tracks[member].totals;
    Real rounding = totals.chi2_of_rounding, chi2_error = 4 * rounding + 2 * square_root(rounding);
    Real log_evidence = log_density(totals.chi2, w_.totals.sds.log() - w_.totals.log_rescale, w_.totals.dof);
    auto has_digit = [](Real value, Real error) INLINED { return error <= larger(magnitude(value) * Float(0.5), 1); };
    Mask evidence_stands = has_digit(log_evidence, chi2_error * Float(0.5));
    Real flat_left = w_.totals.flat_left;
    if (kCareful) evidence_stands = evidence_stands & ((flat_left == 0) | (flat_left >= w_.totals.flat_when_rescaled));
    Mask chi2_stands = has_digit(totals.chi2, chi2_error);
    if (!kCareful) {
      Mask holds = (totals.status == 0) & (w_.totals.retry == 0) & evidence_stands & chi2_stands;
      holds = holds & w_.limits.fits(totals.chi2);
      totals.status = keep(!holds, Real(kPendingData));
    }
    Mask ok = totals.status == 0;
    auto store = [&](Slot slot, Mask stands, Real value) INLINED {
      value = select(stands, value, not_a_number());
      group_.store(slot, &value);
    };
    store(kLogEvidence, ok & evidence_stands, log_evidence);
    store(kChi2, ok & chi2_stands, totals.chi2);
    store(kDof, ok, w_.totals.dof);
    group_.store(kStep, &totals.step);
    group_.store(s_.progress(), &totals.status);
    if (!kCareful || !any(!ok)) return;
    // The results of a model that others share do not depend on how one series fared.
    for (int slot = kMean; slot <= (s_.shared ? kReadingMean : kReadingVar); ++slot)
      group_.blank(Slot(slot), steps_, !ok);
  }

  int steps_;
  Real* memory_;
  Workspace w_;
  Checkpoints saved_;
  Group& group_;
};
