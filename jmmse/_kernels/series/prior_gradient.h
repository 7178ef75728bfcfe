// The gradient in the prior, from what the passes backwards leave at the first step. gradient.h has the notation.
#pragma once

// To solve with a pivot that is this share of its coordinate's variance costs four digits.
constexpr double kLeastSolvedPivot = 1e-8;

class PriorGradient : Shaped {
 public:
  JMMSE_INLINE PriorGradient(Workspace& w, int member, Weights weights)
      : Shaped(w), w_(w), r_(w.tracks[member].r), z_(w.tracks[member].z), states_(w.state_bars[member]), k_(weights) {}

  JMMSE_INLINE void store(Group& group) {
    Columns bar{w_.staging, s_.n, s_.n, s_.n}, columns_bar = w_.later_z;
    if (moves_matrices(s_)) of_columns(columns_bar);
    group.store(kPriorBar, columns_bar.data);
    if (s_.has(kSlackBar)) of_covariance(bar, columns_bar);
    group.store(kSlackBar, bar.data);
    fill(bar.column(0), [&](int i, int) INLINED { return k_.of_data * r_(i); });
    if (reads_means(s_)) add(bar.column(0), states_.mean);
    group.store(kPriorMeanBar, bar.data);
  }

 private:
  // The first state is its mean plus the prior's columns times z, so their cotangent is that of a transition from z.
  JMMSE_INLINE void of_columns(Columns bar) const {
    fill(bar, [&](int j, int i) INLINED { return k_.of_data * r_(i) * z_(j) + k_.of_model * w_.response(j, i); });
    if (reads_smoothed_means(s_))
      add(bar, [&](int j, int i) INLINED { return states_.mean(i) * z_(j) + r_(i) * states_.z_mean(j); });
    if (pulls_back_covariances(s_)) add(bar, [&](int j, int i) INLINED { return 2 * states_.z_cross(j, i); });
  }

  // Along a vague column of the prior's factor L, this cotangent W is far under the rounding of the terms that made it.
  // That of the columns is 2 LᵀW, and loses only half as many digits, so the careful path takes W's shares from it.
  JMMSE_INLINE void of_covariance(Columns W, Columns columns_bar) const {
    fill(W, k_.of_covariance(r_, w_.curvature));
    if (reads_smoothed_means(s_)) add(W, symmetric_product(r_, states_.mean));
    if (pulls_back_covariances(s_)) add(W, states_.covariance);
    if (!kCareful) return require(w_.totals.retry, resolves(w_.prior.variances, w_.peak_curvature), kIllConditioned);
    Columns L = w_.prior.factor;
    auto is_regular = [&](int k) INLINED { return abs2(L(k, k)) > Float(kLeastSolvedPivot) * w_.prior.variances(k); };
    for (int j = 0; j < s_.n; ++j)
      solve_for_shares(L, W.column(j), [&](int k) INLINED { return columns_bar(k, j) * Float(0.5); }, is_regular);
  }

  Workspace& w_;
  Columns r_, z_;
  StateBar states_;
  Weights k_;
};
