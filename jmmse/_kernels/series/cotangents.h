// What the passes of reverse mode share: the ways back through a row and through dense noise, and the sums.
#pragma once

// Takes the response of z to the mean from after a row to before it, and sets `to_y` to its response to that row's y.
JMMSE_INLINE void respond(Columns response, Columns K, Columns h, Columns z_gain, Columns to_y) {
  multiply(response, K, to_y);
  add(to_y, z_gain);
  subtract_outer(response, to_y, h);
}

// A row of dense noise is the caller's plus multiples of the earlier ones. This takes a cotangent back through that.
template <class Entry>
JMMSE_INLINE void undo_decorrelation(Noise noise, Entry entry) {
  int m = noise.sd.rows;
  for (int k = 0; k + 1 < m; ++k) {
    entry(k) = entry(k) + sum(k + 1, m, [&](int i) INLINED { return noise.whitener(i, k) * entry(i); });
  }
}

// For a cotangent with a column for each row.
JMMSE_OUTLINE void undo_in_columns(Noise noise, Columns bar) {
  for (int j = 0; j < bar.rows; ++j) undo_decorrelation(noise, [&](int i) -> Real& { return bar(j, i); });
}

// For that of the noise.
JMMSE_OUTLINE void undo_on_both_sides(Noise noise, Columns bar) {
  auto undo_each_column = [&] {
    for (int j = 0; j < bar.cols; ++j) undo_decorrelation(noise, bar.column(j));
  };
  undo_each_column();
  // The result is symmetric, so a transpose spares the second pass its strides.
  for (int j = 0; j < bar.cols; ++j) {
    for (int i = 0; i < j; ++i) {
      Real upper = bar(i, j);
      bar(i, j) = bar(j, i), bar(j, i) = upper;
    }
  }
  undo_each_column();
}

// The symmetric part of a bᵀ.
JMMSE_INLINE auto symmetric_product(Columns a, Columns b) {
  return [=](int i, int j) INLINED { return (a(i) * b(j) + b(i) * a(j)) * Float(0.5); };
}

// Adds terms to the cotangents of one series at step t. That of H or of the transition is transposed.
class StepSums : Shaped {
 public:
  JMMSE_INLINE StepSums(Workspace& w, Cotangents bars, int t) : Shaped(w), w_(w), bars_(bars), t_(t) {}

  template <class F>
  JMMSE_INLINE void drift(F term) const {
    add_to(kDriftBar, bars_.drift.at(t_, s_.n), term);
  }
  template <class F>
  JMMSE_INLINE void transition(F term) const {
    add_to(kTransitionBar, bars_.transition.at(t_, s_.n, s_.n), term);
  }
  template <class F>
  JMMSE_INLINE void process(F term) const {
    add_covariance(kProcessBar, bars_.process, s_.n, s_.has_factored_process(), term);
  }

  // For the caller's rows.
  template <class F>
  JMMSE_INLINE void y(F term) const {
    add_to(kYBar, bars_.y.at(t_, s_.m), term);
  }
  template <class F>
  JMMSE_INLINE void H(F term) const {
    add_to(kHBar, bars_.H.at(t_, s_.n, s_.m), term);
  }
  template <class F>
  JMMSE_INLINE void noise(F term) const {
    add_covariance(kNoiseBar, bars_.noise, s_.m, s_.has_dense_noise(), term);
  }

  // For the decorrelated rows.
  template <class OfY, class OfH, class OfNoise>
  JMMSE_INLINE void rows(OfY of_y, OfH of_H, OfNoise of_noise) const {
    if (!s_.has_dense_noise()) return y(of_y), H(of_H), noise(of_noise);
    Noise own = w_.noises[t_];
    Columns y_bar{w_.staging, s_.m, 1, s_.m}, H_bar{w_.staging, s_.n, s_.m, s_.n},
        noise_bar{w_.staging, s_.m, s_.m, s_.m};
    if (s_.has(kYBar)) fill(y_bar, of_y), undo_decorrelation(own, y_bar), y(y_bar);
    if (s_.has(kHBar)) fill(H_bar, of_H), undo_in_columns(own, H_bar), H(H_bar);
    if (sums_decorrelated_noise(s_)) return noise(of_noise);
    if (s_.has(kNoiseBar)) fill(noise_bar, of_noise), undo_on_both_sides(own, noise_bar), noise(noise_bar);
  }

 private:
  template <class F>
  JMMSE_INLINE void add_to(Slot slot, Columns bar, F term) const {
    if (s_.has(slot)) add(bar, term);
  }

  template <class F>
  JMMSE_INLINE void add_covariance(Slot slot, Timeline bar, int size, bool is_matrix, F term) const {
    if (is_matrix) return add_to(slot, bar.at(t_, size, size), term);
    add_to(slot, bar.at(t_, size), [&](int i, int) INLINED { return term(i, i); });
  }

  Workspace& w_;
  Cotangents bars_;
  int t_;
};
