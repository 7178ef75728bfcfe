// The fast path: a Cholesky solve in whitened coordinates, and a test of whether to trust it.
// fast.py is the same method in JAX, and gives the reasons for the thresholds.
#pragma once

constexpr Float kMaxInflation = 100, kMinPriorPivot = 1e-2, kMaxSignal = 16;

class Fast {
  friend class FastReverse;

 public:
  JMMSE_INLINE Fast(Shape shape, Arena& arena) : n(shape.n), m(shape.m), in(shape, arena) {
    A = shape.shared ? arena.take(m, n) : in.H;  // H is needed again only for further data
    predicted = arena.take(shape.shared ? m : 0);
    result = arena.take<Real>(2);
    L = arena.take_private(n, n);
    M = arena.take_private(n, n);
    square = {in.prior.data, n, n, L.stride};
    z = arena.take_private(n);
    step = arena.take_private(n);
    penalty = arena.take_private<Real>(n);
    scale = arena.take_private<Real>(n);
    spare = arena.take_private<Real>(n);
  }

  // The Reals that take_private hands out.
  JMMSE_INLINE static constexpr int private_size(int n) { return (2 * n * n + 2 * n) * (1 + JMMSE_COMPLEX) + 3 * n; }

  // Returns whether the careful path has work to do in this group.
  JMMSE_INLINE bool run(Group& group) {
    in.load(group);
    Mask trusted = in.noise_definite & factor_prior();
    weigh_rows();
    Mask all_accepted = everywhere(true);
    for (Count count = 0;;) {
      Mask quiet = whiten_residual(count == 0 || !group.is_same_for_all(kPriorMean));
      // With no observations, as in a Kalman prediction, all that is asked for is the prior's factor.
      if (count == 0) trusted = trusted & (m > 0 ? factor_model() : team_sum(n, penalty) == Real(n));
      if (!in.shape.shared && !any(trusted)) {  // the careful path will write all the rest
        result(1) = kRetryModel;
        group.store_integers(kStatus, result.block(1, 1));
        return true;
      }
      if (m > 0)
        update_mean(false);
      else
        result(0) = 0;
      Mask accepted = quiet & is_all_finite(in.mean);
      result(1) = select(trusted, select(accepted, Real(kOk), Real(kRetryData)), Real(kRetryModel));
      all_accepted = all_accepted & trusted & accepted;
      group.store(kMean, in.mean);
      group.store(kLogEvidence, result.block(0, 1));
      group.store_integers(kStatus, result.block(1, 1));
      if (!in.shape.shared || !group.go_to_step(++count)) break;
      in.load_next_data(group);
    }
    if (in.shape.has(kPosteriorFactor) || in.shape.has(kCov)) store_covariance(group);
    return any(!all_accepted);
  }

 private:
  // The mean of problems that share no model, and whether each is accepted.
  JMMSE_INLINE Mask solve(Group& group) {
    in.load(group);
    Mask accepted = factor_prior();
    weigh_rows();
    accepted = accepted & whiten_residual(true);
    accepted = accepted & factor_model();
    update_mean(true);
    return accepted & is_all_finite(in.mean);
  }

  // Factoring M from its last row makes F = L G⁻ᴴ the Cholesky factor of the posterior.
  JMMSE_INLINE auto reversed(Matrix<Scalar> a) const {
    return [a, last = n - 1](int i, int j) INLINED -> Scalar& { return a(last - i, last - j); };
  }

  // L Lᴴ = P, with 1 on a flat coordinate, which has no penalty.
  JMMSE_INLINE Mask factor_prior() {
    each(0, n, [&](int j) INLINED { penalty(j) = keep(!in.is_flat(j), Real(1)); });
    auto flat = [&](int j) INLINED { return penalty(j) == 0; };
    Mask trusted = everywhere(true);
    Form form = in.shape.prior_form;
    if (form == kDiagonal) {
      fill(L, [&](int i, int j) INLINED {
        return i == j ? Scalar(square_root(select(flat(j), Real(1), in.prior_variance(j)))) : Scalar(0);
      });
      return team_all(n, [&](int j) INLINED { return is_finite(L(j, j)); });
    }
    if (form == kTriangular) {
      fill(L,
           [&](int i, int j) INLINED { return j > i ? Scalar(0) : select(flat(i), identity(i, j), in.prior(i, j)); });
      return team_all(
          n, [&](int i) INLINED { return is_finite(sum(0, i + 1, [&](int j) INLINED { return abs2(L(i, j)); })); });
    }
    if (form == kDense)
      trusted = symmetrize(square, flat, scale, spare, L);
    else
      multiply_out(in.prior_matrix(), false, L);
    each(0, n, [&](int i) INLINED { loop(i + 1, n, [&](int j) INLINED { L(i, j) = Scalar(0); }); });
    return trusted & cholesky(n, L, scale, kMinPriorPivot);
  }

  // Replaces each noise variance by a weight, 1 / sd, which is 0 where y is not observed.
  JMMSE_INLINE void weigh_rows() {
    Real seen = 0;
    log_sd = in.noise_log_sd - team_log_product(m, [&](int i) INLINED {
               Real w = in.variance(i) = inverse_square_root(in.variance(i));
               seen = seen + keep(w != 0, Real(1));
               return select(w == 0, Real(1), w);
             });
    count = over_team(seen) + team_sum(n, penalty) - Real(n);
  }

  JMMSE_INLINE Real weight(int i) const { return in.variance(i); }
  JMMSE_INLINE Scalar weighted(int i, Scalar value) const { return keep(weight(i) != 0, value * weight(i)); }

  // Replaces y by b, the whitened y - Hμ, and returns whether that is small enough.
  JMMSE_INLINE Mask whiten_residual(bool new_mean) {
    Real signal = 0;
    auto subtract = [&](int i, Scalar value) INLINED {
      if (in.shape.shared) predicted(i) = value;
      signal = signal + abs2(in.y(i) = weighted(i, in.y(i) - value));
    };
    if (new_mean)
      multiply_vector(0, m, 0, n, in.H, in.mean, subtract);
    else
      each(0, m, [&](int i) INLINED { subtract(i, predicted(i)); });
    return over_team(signal) <= kMaxSignal / kRoundoff;
  }

  // A = whitened H L, and G Gᴴ = M = AᴴA + penalty. Returns whether M is well conditioned.
  JMMSE_INLINE Mask factor_model() {
    if (in.shape.prior_form == kDiagonal) {
      fill(A, [&](int i, int j) INLINED { return weighted(i, in.H(i, j) * real(L(j, j))); });
    } else {
      // Left to right, so that A can take the place of H.
      each(0, tiles(m, kRowTile), [&](int i) INLINED {
        loop(0, tiles(n, kTile), [&](int j) INLINED {
          tile<kRowTile, kTile>(i * kRowTile, j * kTile, m, n, j * kTile, n, in.H, L,
                                [&](int row, int col, Scalar value) INLINED { A(row, col) = weighted(row, value); });
        });
      });
    }
    auto G = reversed(M);
    each(0, n, [&](int i) INLINED {
      loop(0, i + 1, [&](int j) INLINED { G(i, j) = i == j ? Scalar(penalty(n - 1 - i)) : Scalar(0); });
    });
    add_gram(m, n, [&](int i, int j) INLINED { return A(i, n - 1 - j); }, G);
    each(0, n, [&](int j) INLINED { spare(j) = real(M(j, j)); });
    cholesky(n, G, scale, 0);
    log_sd = log_sd - team_log_product(n, scale);

    // With no flat coordinate M ≥ I, so (M⁻¹)_jj ≤ 1 and a small diagonal settles it.
    Mask settled = team_all(n, [&](int j) INLINED { return spare(j) <= kMaxInflation * penalty(j); }) &
                   team_all(n, [&](int j) INLINED { return is_finite(scale(j)); });
    if (!any(!settled)) return settled;
    fill(square, [&](int i, int j) INLINED { return identity(i, j); });
    divide_by_adjoint(n, n, true, reversed(square), G, scale);
    each(0, n, [&](int i) INLINED {
      spare(i) = spare(i) * sum(0, i + 1, [&](int j) INLINED { return abs2(square(i, j)); });
    });
    return settled | team_all(n, [&](int j) INLINED { return spare(j) <= kMaxInflation; });
  }

  // The posterior mean μ + Lz and the log evidence.
  JMMSE_INLINE void update_mean(bool residual_wanted) {
    Real misfit =
        ridge(A, reversed(M), scale, [&](int j) INLINED { return n - 1 - j; }, penalty, in.y, z, step, residual_wanted);
    result(0) = log_density(misfit, log_sd, count);
    multiply_vector(0, n, 0, n, L, z, [&](int i, Scalar value) INLINED { in.mean(i) = in.mean(i) + value; });
  }

  JMMSE_INLINE void store_covariance(Group& group) {
    group.go_to_model();
    if (m > 0) divide_by_adjoint(n, n, true, reversed(L), reversed(M), scale);
    if (in.shape.has(kPosteriorFactor)) {
      fill(square, L);
      group.store(kPosteriorFactor, square);
    }
    if (in.shape.has(kCov)) {
      multiply_out(L, true, square);
      group.store(kCov, square);
    }
  }

  const int n, m;
  Inputs in;
  Matrix<Scalar> A, L, M, z, step, predicted;
  Matrix<Scalar> square;  // the prior's memory, free once L is known
  Matrix<Real> penalty, scale, spare, result;
  Real log_sd, count;
};
