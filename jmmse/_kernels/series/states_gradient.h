// The gradient of a loss that reads the states, over one block. gradient.h has the notation, and covariances.py has z.
//
// Let g be the cotangent of a step's mean, and V that of its covariance. No term inverts a covariance or subtracts one,
// so flat starts and exact rows need no case of their own.
#pragma once

// V at step t.
JMMSE_INLINE void read_covariance_bar(const Workspace& w, int t, Columns V) {
  const Shape& s = w.shape();
  Columns cov_bar = w.cov_bar.at(t, s.n, s.n), var_bar = w.var_bar.at(t, s.n);
  fill(V,
       [&](int i, int j) INLINED { return s.has(kCovBar) ? (cov_bar(i, j) + cov_bar(j, i)) * Float(0.5) : Real(0); });
  for (int i = 0; s.has(kVarBar) && i < s.n; ++i) V(i, i) = V(i, i) + var_bar(i);
}

// Smoothing takes z backwards in time, so its cotangents go forwards. This leaves them for each step of the block.
template <int N>
class CotangentsOfZ : Shaped {
 public:
  JMMSE_INLINE CotangentsOfZ(Workspace& w, Arena& arena, int member) : Shaped(w), w_(w), bar_(w.z_bars[member]) {
    V_ = arena.take_columns(s_.n, s_.n), product_ = arena.take_columns(s_.n, s_.n);
  }

  JMMSE_INLINE void run(Block block) {
    for (int t = 0; t < block.count; ++t) {
      Link link = w_.links[t];
      ZBar now = w_.z_bar_history[t];
      now.copy(bar_);
      if (s_.has(kMeanBar)) {
        add(now.mean, inner(link.basis, w_.mean_bar.at(t, s_.n)));
        fill(bar_.mean, inner(link.G, now.mean));
      }
      if (!reads_covariances(s_)) continue;
      read_covariance_bar(w_, t, V_);
      multiply<kRightLower>(V_, link.basis, product_);
      add(now.covariance, inner(link.basis, product_));
      multiply(now.covariance, link.G, product_);
      fill(bar_.covariance, inner(link.G, product_));
    }
  }

 private:
  Workspace& w_;
  ZBar bar_;
  Columns V_, product_;
};

// The smoothed means. Tilting the density by exp(ε gᵀx) adds ε gᵀx to the log evidence, to first order. So the gradient
// is the change in that of the evidence, as λ, r and x change by ε times λ', r' and x'. Those take n² a step.
template <int N>
class SmoothedMeansGradient : Shaped {
 public:
  JMMSE_INLINE SmoothedMeansGradient(Workspace& w, Arena& arena, int member)
      : Shaped(w), w_(w), bars_(w.cotangents[member]), later_(w.state_bars[member]) {
    r_ = arena.take_columns(s_.n), z_ = arena.take_columns(s_.n), x_ = arena.take_columns(s_.n);
    spare_ = arena.take_columns(s_.n);
  }

  JMMSE_INLINE void run(Block block) {
    fill(r_, later_.mean), fill(z_, later_.z_mean), clear(x_);
    for (int t = block.count - 1; t >= 0; --t) {
      Columns z_bar = w_.z_bar_history[t].mean;
      if (moves_matrices(s_)) shift_state(w_.links[t], z_bar, block.goes_on(t));
      if (block.goes_on(t)) through_transition(t, w_.history[t]);
      through_rows(t, w_.history[t], z_bar);
      if (moves_matrices(s_) && any(w_.totals.has_flat != 0)) {
        Link link = w_.links[t];
        restore_shares(
            link, r_, [&](int k) INLINED { return -z_bar(k); }, [&](int k) INLINED { return link.stays_open(k) == 0; });
      }
      add(r_, w_.mean_bar.at(t, s_.n));
    }
    fill(later_.mean, r_), fill(later_.z_mean, z_);
  }

 private:
  // x' is the covariance of the state with the loss.
  JMMSE_INLINE void shift_state(Link link, Columns z_bar, bool goes_on) {
    if (!goes_on) fill(z_, inner(link.G, z_bar));
    multiply(link.G, z_, x_);
    fill(spare_, inner(link.E, z_bar));
    multiply<kLeftLower>(link.E, spare_, z_);
    add(z_, x_);
    multiply<kLeftLower>(link.basis, z_, x_);
  }

  JMMSE_INLINE void through_transition(int t, History fit) {
    StepSums sums(w_, bars_, t);
    sums.drift(r_);
    sums.process(symmetric_product(fit.later_r, r_));
    sums.transition([&](int j, int i) INLINED { return r_(i) * fit.smoothed(j) + fit.later_r(i) * x_(j); });
    w_.transitions[t].pull_back_slope(r_, spare_);
  }

  JMMSE_INLINE void through_rows(int t, History fit, Columns z_bar) {
    Columns lambda = w_.of_rows.column(0);
    for (int i = s_.m - 1; i >= 0; --i) {
      lambda(i) = -(dot(w_.links[t].z_gain.column(i), z_bar) + dot(w_.gains[t].gain.column(i), r_));
      for (int j = 0; j < s_.n; ++j) add_product(r_(j), w_.rows[t].h(j, i), lambda(i));
    }
    StepSums(w_, bars_, t)
        .rows([&](int i, int) INLINED { return -lambda(i); },
              [&](int j, int i) INLINED { return lambda(i) * fit.smoothed(j) + fit.lambda(i) * x_(j); },
              symmetric_product(fit.lambda, lambda));
  }

  Workspace& w_;
  Cotangents bars_;
  StateBar later_;
  Columns r_, z_, x_, spare_;
};

// The covariances of either view, the filtered means and the predicted readings. It carries r and W, the cotangents of
// the predicted mean and covariance. The gradients of H and of the transition need their products with that covariance,
// which may be flat, so it also carries c and X, their products with the covariance of z and the state.
//
// In the smoother, W and X come from this step's and later states alone. The earlier ones enter through Z, the
// cotangent of the covariance of z, and the responses of z.
template <int N>
class CovariancesGradient : Shaped {
 public:
  JMMSE_INLINE CovariancesGradient(Workspace& w, Arena& arena, int member)
      : Shaped(w), w_(w), bars_(w.cotangents[member]), bar_(w.state_bars[member]), step_(w.step_response) {
    first_ = arena.take_columns(s_.n, s_.n), second_ = arena.take_columns(s_.n, s_.n),
    V_ = arena.take_columns(s_.n, s_.n);
    r_ = arena.take_columns(s_.n), c_ = arena.take_columns(s_.n), filtered_ = arena.take_columns(s_.n);
    pull_ = arena.take_columns(s_.n), spare_ = arena.take_columns(s_.n);
  }

  JMMSE_INLINE void run(Block block) {
    clear(r_), clear(c_), clear(filtered_);
    if (reads_filtered_means(s_)) fill(r_, bar_.mean), fill(c_, bar_.z_mean);
    for (int t = block.count - 1; t >= 0; --t) {
      read_covariance_bar(w_, t, V_);
      if (moves_matrices(s_)) find_z_covariance(w_.links[t]);
      if (reads_filtered_means(s_)) find_filtered_mean(w_.gains[t], w_.history[t]);
      if (block.goes_on(t)) through_transition(t, w_.links[t]);
      if (!s_.smooth) take_in_filtered(t, w_.links[t]);
      find_responses(t);
      add_rows(t, w_.links[t]);
      through_rows(t, w_.links[t]);
      if (s_.smooth) take_in_smoothed(w_.links[t]);
      if (reads_readings(s_)) take_in_readings(t, w_.links[t]);
      if (moves_matrices(s_) && any(w_.totals.has_flat != 0)) restore(t, w_.links[t]);
    }
    if (reads_filtered_means(s_)) fill(bar_.mean, r_), fill(bar_.z_mean, c_);
  }

 private:
  // See restore_shares.
  JMMSE_INLINE void restore(int t, Link link) {
    for (int i = 0; !s_.smooth && s_.has(kMeanBar) && i < s_.n; ++i) {
      Mask is_open = w_.gains[t].variances(i) == infinity();
      bar_.reads_open = select(is_open & (w_.mean_bar.at(t, s_.n)(i) != 0), 1, bar_.reads_open);
    }
    for (int i = 0; s_.has(kReadingMeanBar) && i < s_.m; ++i) {
      Mask is_open = sees_flat_column(link, w_.rows[t].given.column(i), w_.limits.faint);
      bar_.reads_open = select(is_open & (w_.reading_mean_bar.at(t, s_.m)(i) != 0), 1, bar_.reads_open);
    }
    Mask is_determined = bar_.reads_open == 0;
    remove_shares(link, r_, is_determined);
    remove_shares_on_both_sides(link, bar_.covariance, is_determined);
    remove_shares_of_rows(link, bar_.z_cross, is_determined);
    if (s_.smooth) restore_response(link, bar_.response);
  }

  // Given all data, or those so far.
  JMMSE_INLINE void find_z_covariance(Link link) {
    if (s_.smooth) multiply(link.G, bar_.z_covariance, first_);
    multiply(s_.smooth ? first_ : link.G, transposed(link.G), bar_.z_covariance);
    multiply<kLeftLower>(link.E, transposed(link.E), first_);
    add(bar_.z_covariance, first_);
  }

  JMMSE_INLINE void find_filtered_mean(Gains g, History history) {
    multiply(g.gain, history.innovations, filtered_);
    add(filtered_, history.predicted);
  }

  JMMSE_INLINE void through_transition(int t, Link link) {
    StepSums sums(w_, bars_, t);
    Transition transition = w_.transitions[t];
    Columns W = bar_.covariance, X = bar_.z_cross, response = bar_.response;
    sums.drift(r_), sums.process(W);
    if (s_.smooth) {
      multiply(link.G, response, first_);
      multiply(w_.z_bar_history[t].covariance, first_, second_);
      sums.process(inner(first_, second_));
      multiply(first_, transition.A, response);
      if (s_.has(kTransitionBar)) multiply(bar_.z_covariance, second_, first_);
    }
    if (moves_matrices(s_)) {
      multiply(link.G, X, second_);
      multiply(second_, transition.A, X);
      multiply(link.G, c_, spare_), fill(c_, spare_);
    }
    if (s_.has(kTransitionBar)) {
      if (s_.smooth) add(second_, first_);
      multiply<kLeftLower>(link.basis, second_, first_);
      sums.transition([&](int j, int i) INLINED { return 2 * first_(j, i) + r_(i) * filtered_(j); });
    }
    transition.pull_back_slope(r_, spare_);
    transition.pull_back_curvature(W, first_, second_);
  }

  JMMSE_INLINE void take_in_filtered(int t, Link link) {
    Columns g = w_.mean_bar.at(t, s_.n);
    add(bar_.covariance, V_);
    if (s_.has(kMeanBar)) add(r_, g);
    if (!moves_matrices(s_)) return;
    multiply(bar_.z_covariance, transposed(link.basis), first_);
    multiply(first_, V_, second_), add(bar_.z_cross, second_);
    if (s_.has(kMeanBar)) multiply(first_, g, spare_), add(c_, spare_);
  }

  JMMSE_INLINE void take_in_smoothed(Link link) {
    // The response of the smoothed mean to the predicted one.
    multiply<kLeftLower>(link.basis, bar_.response, first_);
    for (int i = 0; i < s_.n; ++i) first_(i, i) = first_(i, i) + 1;
    multiply(V_, first_, second_);
    add(bar_.covariance, inner(first_, second_));
    if (!moves_matrices(s_)) return;
    fill(first_, inner(link.basis, second_));
    multiply(bar_.z_covariance, first_, second_), add(bar_.z_cross, second_);
  }

  // The readings are H x and H P Hᵀ, of the predicted state. Their cotangents g and V give it Hᵀg and HᵀV H.
  JMMSE_INLINE void take_in_readings(int t, Link link) {
    Columns H = w_.rows[t].given, g = w_.reading_mean_bar.at(t, s_.m), HV = step_.WK;
    Columns var_bar = w_.reading_var_bar.at(t, s_.m), cov_bar = w_.reading_cov_bar.at(t, s_.m, s_.m);
    bool has_flat = any(w_.totals.has_flat != 0);
    // A reading that is not open has only a residue in each flat column.
    auto in_z = [&](Columns a) INLINED {
      return [=](int k, int j) INLINED {
        return has_flat ? keep(link.flat(k) == 0, inner(link.basis, a)(k, j)) : inner(link.basis, a)(k, j);
      };
    };
    if (s_.has(kReadingMeanBar)) {
      multiply(H, g, spare_), add(r_, spare_);
      if (moves_matrices(s_)) add(c_, in_z(spare_));
      StepSums(w_, bars_, t).H([&](int j, int i) INLINED { return g(i) * w_.history[t].predicted(j); });
    }
    if (!s_.has(kReadingVarBar) && !s_.has(kReadingCovBar)) return;
    auto symmetric = [&](int i, int j) INLINED { return (cov_bar(i, j) + cov_bar(j, i)) * Float(0.5); };
    s_.has(kReadingCovBar) ? multiply(H, symmetric, HV) : clear(HV);
    if (s_.has(kReadingVarBar)) add(HV, [&](int j, int i) INLINED { return H(j, i) * var_bar(i); });
    multiply(HV, transposed(H), first_), add(bar_.covariance, first_);
    if (moves_matrices(s_)) add(bar_.z_cross, in_z(first_));
    if (!s_.has(kHBar)) return;
    fill(step_.of_z, in_z(HV));
    multiply<kLeftLower>(link.basis, step_.of_z, step_.of_state);
    StepSums(w_, bars_, t).H([&](int j, int i) INLINED { return 2 * step_.of_state(j, i); });
  }

  // Those of the step's rows as a whole. Also ν, the innovations over their covariance, and their pull Hᵀν.
  JMMSE_INLINE void find_responses(int t) {
    Gains g = w_.gains[t];
    Columns nu = w_.of_rows.column(0);
    set_identity(step_.kept), clear(pull_), clear(nu);
    for (int i = s_.m - 1; i >= 0; --i) {
      Columns K = g.gain.column(i), h = w_.rows[t].h.column(i), to_y = step_.mean_to_y.column(i);
      multiply(step_.kept, K, to_y);
      subtract_outer(step_.kept, to_y, h);
      if (s_.smooth) respond(bar_.response, K, h, w_.links[t].z_gain.column(i), step_.z_to_y.column(i));
      if (!reads_filtered_means(s_)) continue;
      nu(i) = g.precision(i) * w_.history[t].innovations(i) - dot(K, pull_);
      for (int j = 0; j < s_.n; ++j) add_product(pull_(j), h(j), nu(i));
    }
  }

  JMMSE_INLINE void add_rows(int t, Link link) {
    Columns nu = w_.of_rows.column(0), y_bar = w_.of_rows.column(1), K = step_.mean_to_y, Y = step_.z_to_y;
    Columns WK = step_.WK, ZY = step_.ZY, of_z = step_.of_z, of_state = step_.of_state;
    fill(y_bar, inner(K, r_));
    multiply(bar_.covariance, K, WK);
    if (s_.smooth) multiply(w_.z_bar_history[t].covariance, Y, ZY);
    if (s_.has(kHBar)) {
      multiply(bar_.z_cross, K, of_z);
      if (s_.smooth) multiply(bar_.z_covariance, ZY, of_state), add(of_z, of_state);
      fill(of_z, [&](int j, int i) INLINED { return nu(i) * c_(j) - 2 * of_z(j, i); });
      multiply<kLeftLower>(link.basis, of_z, of_state);
    }
    StepSums(w_, bars_, t)
        .rows(
            y_bar, [&](int j, int i) INLINED { return of_state(j, i) - y_bar(i) * filtered_(j); },
            [&](int i, int j) INLINED {
              return inner(K, WK)(i, j) + (s_.smooth ? inner(Y, ZY)(i, j) : -symmetric_product(y_bar, nu)(i, j));
            });
  }

  JMMSE_INLINE void through_rows(int t, Link link) {
    Columns W = bar_.covariance, X = bar_.z_cross;
    fill(spare_, inner(step_.kept, r_)), fill(r_, spare_);
    multiply(W, step_.kept, first_);
    fill(W, inner(step_.kept, first_));
    add(W, symmetric_product(r_, pull_));
    if (!moves_matrices(s_)) return;
    multiply(X, step_.kept, first_), fill(X, first_);
    if (!reads_filtered_means(s_)) return;
    multiply(link.z_gain, w_.history[t].innovations, spare_);
    add(X, [&](int i, int j) INLINED { return (c_(i) * pull_(j) + spare_(i) * r_(j)) * Float(0.5); });
  }

  Workspace& w_;
  Cotangents bars_;
  StateBar bar_;
  StepResponse step_;
  Columns first_, second_, V_, r_, c_, filtered_, pull_, spare_;
};
