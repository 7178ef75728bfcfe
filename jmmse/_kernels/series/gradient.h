// The gradient of the log evidence, backwards over one block, after Koopman and Shephard (1992).
//
// Let r be its gradient in the predicted mean, and -N its curvature there. For a row h with gain K, innovation e and
// innovation variance s, taking r and N from after the row,
//
//     λ = e / s - Kᵀr,   Π = 1 / s + KᵀN K,   r ← r + hᵀλ,   N ← (I - K h)ᵀ N (I - K h) + hᵀh / s.
//
// With x the smoothed mean, Γ = ∂x/∂y, and B the response of x to the next step's predicted mean, the gradient is
//
//     y: -λ      noise: (λλᵀ - Π) / 2      H: λxᵀ - Γᵀ
//     drift: r   process noise: (r rᵀ - N) / 2      transition: r xᵀ + Bᵀ
//
// and the prior's is as the drift's and the process noise's. The terms in λ and r are the gradient of -χ² / 2, and the
// others need no data. Γ and B come from the response of z, so a vague or flat start cancels nothing in them.
#pragma once

// Whether N is right to within a small share of 1 / variance. If that variance is vague, N has cancelled.
JMMSE_INLINE Mask resolves(Columns variances, Columns peak_curvature) {
  return dot(variances, peak_curvature) * kRoundoff <= Float(kMaxFastGradientError);
}

template <int N>
class ModelGradient : Shaped {
 public:
  JMMSE_INLINE ModelGradient(Workspace& w, Arena& arena) : Shaped(w), w_(w), N_(w, arena), product_(N_.spare) {}

  JMMSE_INLINE void run(Block block) {
    bool has_flat = any(w_.totals.has_flat != 0);
    N_.load();
    for (int t = block.count - 1; t >= 0; --t) {
      if (block.goes_on(t)) through_transition(t, w_.terms[t]);
      through_rows(block, t, w_.terms[t]);
      if (!has_flat) continue;
      N_.remove_flat_shares(w_.links[t]);
      if (moves_matrices(s_)) restore_response(w_.links[t], w_.response);
    }
    N_.store(block);
    if (!kCareful) require(w_.totals.retry, holds_, kIllConditioned);
  }

 private:
  JMMSE_INLINE void through_transition(int t, ModelTerms terms) {
    Columns A = w_.transitions[t].A;
    if (s_.has(kProcessBar)) N_.copy_to(terms.process);
    if (!kCareful && s_.has(kProcessBar)) holds_ = holds_ & resolves(w_.processes[t].variances, w_.peak_curvature);
    N_.through_transition(w_.transitions[t]);
    if (!moves_matrices(s_)) return;
    Link link = w_.links[t];
    multiply(link.G, w_.response, product_);
    if (s_.has(kTransitionBar)) multiply<kLeftLower>(link.basis, product_, terms.transition);
    multiply(product_, A, w_.response);
  }

  JMMSE_INLINE void through_rows(Block block, int t, ModelTerms terms) {
    Gains g = w_.gains[t];
    for (int i = s_.m - 1; i >= 0; --i) {
      Columns K = g.gain.column(i), h = w_.rows[t].h.column(i);
      Real precision = terms.noise(i, terms.noise.cols > 1 ? i : 0) = g.precision(i) + N_.along(K);
      if (!kCareful) {
        Real size = sum(0, s_.n, [&](int j) INLINED { return abs2(K(j)) * w_.peak_curvature(j); });
        holds_ = holds_ & (size * kRoundoff <= Float(kMaxFastGradientError) * precision);
      }
      if (s_.has_dense_noise() && s_.has(kNoiseBar)) between_rows(i, K, h, terms.noise);
      N_.through_row(Count(block.first + t) * s_.m + i, h, g.precision(i), precision);
      if (moves_matrices(s_)) respond_to_row(i, K, h, w_.links[t], terms);
    }
    if (!s_.has_dense_noise()) return;
    undo_in_columns(w_.noises[t], terms.H);
    if (s_.has(kNoiseBar) && !sums_decorrelated_noise(s_)) to_given_rows(w_.noises[t], terms.noise);
  }

  // Π of a precise row on which later ones are regressed is the difference of far larger terms.
  JMMSE_INLINE void to_given_rows(Noise noise, Columns Pi) {
    Columns sizes = w_.of_rows.column(0);
    for (int i = 0; !kCareful && i < s_.m; ++i)
      sizes(i) = sum(i + 1, s_.m, [&](int k) INLINED { return abs2(noise.whitener(k, i)) * Pi(k, k); });
    undo_on_both_sides(noise, Pi);
    for (int i = 0; !kCareful && i < s_.m; ++i)
      holds_ = holds_ & (sizes(i) * kRoundoff <= Float(kMaxFastGradientError) * Pi(i, i));
  }

  // The entries of Π between row i and the later ones. Row j of `slopes` is -∂λ_j/∂mean, at the mean after row i.
  JMMSE_INLINE void between_rows(int i, Columns K, Columns h, Columns Pi) {
    Columns slopes{w_.of_rows.column(2).data, s_.m, s_.n, w_.of_rows.stride};
    for (int j = i + 1; j < s_.m; ++j) {
      Pi(i, j) = Pi(j, i) = -sum(0, s_.n, [&](int k) INLINED { return slopes(j, k) * K(k); });
      for (int k = 0; k < s_.n; ++k) add_product(slopes(j, k), h(k), Pi(i, j));
    }
    for (int k = 0; k < s_.n; ++k) slopes(i, k) = h(k) * Pi(i, i) - N_.times_gain(k);
  }

  JMMSE_INLINE void respond_to_row(int i, Columns K, Columns h, Link link, ModelTerms terms) {
    Columns to_y = product_.column(0);
    respond(w_.response, K, h, link.z_gain.column(i), to_y);
    if (s_.has(kHBar)) multiply<kLeftLower>(link.basis, to_y, terms.H.column(i));
  }

  Workspace& w_;
  Curvature<kCareful> N_;
  Columns product_;
  Mask holds_ = everywhere(true);
};

// How much the loss weighs -χ² / 2, and the rest of the log evidence.
struct Weights {
  Real of_data, of_model;

  // The cotangent of a covariance. If `curvature` is a column, that is its diagonal, and only i = j may be asked for.
  JMMSE_INLINE auto of_covariance(Columns slope, Columns curvature) const {
    return [=, *this](int i, int j) INLINED {
      return (of_data * slope(i) * slope(j) - of_model * curvature(i, curvature.cols == 1 ? 0 : j)) * Float(0.5);
    };
  }
};

template <int N>
class SeriesGradient : Shaped {
 public:
  JMMSE_INLINE SeriesGradient(Workspace& w, Arena& arena, int member, const Weights* weights)
      : Shaped(w), w_(w), track_(w.tracks[member]), bars_(w.cotangents[member]), mean_(arena, s_.n, 1), k_(*weights) {
    r_ = arena.take_columns(s_.n), earlier_r_ = arena.take_columns(s_.n);
  }

  JMMSE_INLINE void run(Block block) {
    bool has_flat = any(w_.totals.has_flat != 0);
    fill(r_, track_.r);
    fill(mean_.z, track_.z), clear(mean_.x);
    for (int t = block.count - 1; t >= 0; --t) {
      History history = w_.history[t];
      if (moves_matrices(s_)) mean_.step_back(w_.links[t], history);
      if (kCareful && moves_matrices(s_) && has_flat) keep_in_range(mean_.z);
      fill(history.later_r, r_), fill(history.smoothed, mean_.x);
      if (block.goes_on(t)) through_transition(t, w_.terms[t]);
      through_rows(t, w_.terms[t]);
      if (has_flat) remove_shares(w_.links[t], r_);
    }
    fill(track_.r, r_);
    fill(track_.z.column(0), mean_.z);
  }

 private:
  JMMSE_INLINE void through_transition(int t, ModelTerms terms) {
    if (reads_evidence(s_)) {
      StepSums sums(w_, bars_, t);
      sums.drift([&](int i, int) INLINED { return k_.of_data * r_(i); });
      sums.process(k_.of_covariance(r_, terms.process));
      sums.transition([&](int j, int i)
                          INLINED { return k_.of_data * r_(i) * mean_.x(j) + k_.of_model * terms.transition(j, i); });
    }
    w_.transitions[t].pull_back_slope(r_, earlier_r_);
  }

  JMMSE_INLINE void through_rows(int t, ModelTerms terms) {
    Gains g = w_.gains[t];
    Columns lambda = w_.of_rows.column(0);
    for (int i = s_.m - 1; i >= 0; --i) {
      lambda(i) = g.precision(i) * w_.history[t].innovations(i) - dot(g.gain.column(i), r_);
      for (int j = 0; j < s_.n; ++j) add_product(r_(j), w_.rows[t].h(j, i), lambda(i));
    }
    fill(w_.history[t].lambda, lambda);
    if (!reads_evidence(s_)) return;
    StepSums sums(w_, bars_, t);
    if (sums_decorrelated_noise(s_)) sums.noise(k_.of_covariance(lambda, terms.noise));
    if (s_.has_dense_noise()) undo_decorrelation(w_.noises[t], lambda);
    if (!sums_decorrelated_noise(s_)) sums.noise(k_.of_covariance(lambda, terms.noise));
    sums.y([&](int i, int) INLINED { return -k_.of_data * lambda(i); });
    sums.H([&](int j, int i) INLINED { return k_.of_data * lambda(i) * mean_.x(j) - k_.of_model * terms.H(j, i); });
  }

  Workspace& w_;
  Track track_;
  Cotangents bars_;
  SmoothedMean mean_;
  Weights k_;
  Columns r_, earlier_r_;
};
