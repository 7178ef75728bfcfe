// Reverse-mode derivatives. Each path solves again, so that only the inputs are saved for it, and hands its
// Sensitivity to the Pullback. See of_information.py and of_exchange.py.
#pragma once

// For problems that the fast path accepts. The prior's rows are Z = L⁻¹, each with sd 1.
class FastReverse {
 public:
  JMMSE_INLINE FastReverse(Shape shape, Arena& arena)
      : n(shape.n), m(shape.m), fast(shape, arena), back(shape, fast.form.A, arena), rotated(back, arena) {
    responses = arena.take(m + n, n);
    scale = arena.take<Real>(n);
    s.gain = arena.take(m + n, n);
    s.multiplier = arena.take(m + n);
    s.precision = arena.take<Real>(m);
    s.prior_precision = arena.take(n, n);
    s.Z = arena.take(n, n);
    s.mean = fast.mean;
    s.posterior_root = fast.model.L;
    s.root = fast.model.in.prior_matrix();
    s.sd = arena.take<Real>(m + n);
    s.dense_precision = back.R_bar;
  }

  // Returns whether it leaves any problem of this group pending.
  JMMSE_INLINE bool run(Group& group) {
    Mask accepted = fast.model.load(group);
    accepted = accepted & fast.factor();
    accepted = accepted & fast.apply();
    back.load(group);
    accepted = accepted & whiten_prior(group);
    accepted = (accepted & find_sensitivity()) | back.failed;
    fast.store.status(group, accepted, kOk);
    if (!any(accepted)) return true;
    rotated.run(group, back, s, fast.model.in.dense);
    return any(!accepted);
  }

 private:
  // Sets Z and Z L. Returns whether L is regular enough for that.
  JMMSE_INLINE Mask whiten_prior(Group& group) {
    Matrix<Scalar> L = fast.model.L, adjoint_Z = s.prior_precision;  // which is not in use yet
    solve_for_identity(L, scale, adjoint_Z);
    fill(s.Z, adjoint(adjoint_Z));
    if (fast.shape.prior_form == kTriangular) fill(s.root, [&](int i, int j) INLINED { return identity(i, j); });
    if (fast.shape.prior_form == kFactor) {
      group.load(kPrior, s.root);
      group.wait();
      each(0, n, [&](int j) INLINED { scale(j) = 1 / real(L(j, j)); });
      solve_lower_columns(L, scale, s.root);
    }
    return fast.shape.has_factor_prior() ? is_regular(L, kRegularPivot / fast.model.in.given.headroom())
                                         : team_all(n, [&](int j) INLINED { return abs2(L(j, j)) > 0; });
  }

  // [A T; T] has orthonormal columns. Weighted, they are each row's `responses` V: Γ = F Vᴴ, and Π = weight² - V Vᴴ.
  JMMSE_INLINE Mask find_sensitivity() {
    const Whitened& model = fast.model;
    Information& form = fast.form;
    Matrix<Scalar> T = responses.block(m, n), F = s.posterior_root;
    Mask accurate = fast.find_responses(responses.block(0, m));
    fill(T, [&](int i, int j) INLINED { return identity(i, j) * model.penalty(i); });
    form.times_T(T, true);
    form.times_T(F, true);
    each_pair(tiles(m + n, kTile), tiles(n, kTile), [&](int i, int j) INLINED {
      tile<kTile, kTile>(i * kTile, j * kTile, m + n, n, 0, smaller((j + 1) * kTile, n), responses, adjoint(F),
                         into(s.gain));
    });
    each(0, m, [&](int i) INLINED {
      s.precision(i) = fast.precision(responses, i);
      s.multiplier(i) = model.in.y(i);
      s.sd(i) = 1 / model.weight(i);
    });
    model.unwhiten(s.multiplier.block(0, m));
    // Whitening dense noise spreads every row's error over the others. So a row of leverage 1 does no harm there,
    // unless it is far more precise than they are.
    if (model.in.has_dense_noise()) {
      Real allowed = largest(0, m, s.precision) * model.max_inflation();
      accurate = accurate | team_all(m, [&](int i) INLINED { return model.noise_precision(i) <= allowed; });
    }
    multiply_lower(s.dense_precision.rows, 0, n, false, responses, adjoint(responses),
                   [&](int i, int j, Scalar value)
                       INLINED { s.dense_precision(i, j) = model.in.dense.inverse(i, j) - value; });
    multiply_lower(n, 0, n, true, T, adjoint(T),
                   [&](int i, int j, Scalar value) INLINED { s.prior_precision(i, j) = value * Real(-1); });
    each(0, n, [&](int j) INLINED {
      Real informed = form.pivot_less_one(j) * abs2(form.T_diagonal(j)) * model.penalty(j);  // 1 - T_jj²
      s.prior_precision(j, j) = Scalar(informed - row_square(T.columns(0, j), j));
      s.multiplier(m + j) = form.z(j) * -model.penalty(j);
      s.sd(m + j) = 1 / model.penalty(j);
    });
    return accurate;
  }

  const int n, m;
  Fast fast;
  Pullback back;
  RotatedPullback rotated;
  Sensitivity s;
  Matrix<Scalar> responses;
  Matrix<Real> scale;
};

// For any problem.
class CarefulReverse {
 public:
  JMMSE_INLINE CarefulReverse(Shape shape, Arena& arena)
      : n(shape.n), m(shape.m), x(shape, arena), back(shape, x.in.H, arena), rotated(back, arena) {
    D = arena.take(m + n, back.R_bar.rows > n ? m : n);
    back.slant.Z_bar = arena.take(shape.prior_form == kTriangular && shape.has(kPriorBar) ? n : 0, n);
    back.slant.prior_mean = x.in.mean;
    s = {x.mean,           x.multiplier, x.root,       x.gain, x.precision,
         arena.take(n, n), x.prior.Z,    x.prior.root, x.sd,   back.R_bar};
  }

  JMMSE_INLINE void run(Group& group) {
    x.in.load(group);
    x.in.drop_missing(x.in.H);
    x.in.drop_missing(x.in.y);
    if (x.in.has_dense_noise()) x.in.dense.whiten(x.in.H), x.in.dense.whiten(x.in.y);
    x.factor();
    x.estimate();
    find_precision(m, s.prior_precision);
    if (x.in.has_dense_noise()) unwhiten();
    back.slant.is_slanted = x.prior.is_slanted;
    back.load(group);
    rotated.run(group, back, s, x.in.dense);
  }

 private:
  // Π = DᴴD - V Vᴴ, with D = diag(weight) - Y pivots. Sets the lower triangle of its block from the row `first`.
  JMMSE_INLINE void find_precision(int first, Matrix<Scalar> block) {
    Matrix<Scalar> columns = D.columns(0, block.rows), V = x.V.block(first, block.rows);
    fill(columns, [&](int i, int c) INLINED {
      return identity(i, first + c) * x.weight(i) -
             x.pivots.if_pivot(first + c, [&](int j) INLINED { return x.Y(i, j); });
    });
    multiply_lower(block.rows, 0, n, false, V, adjoint(V),
                   [&](int i, int j, Scalar value) INLINED { block(i, j) = value * Real(-1); });
    add_gram(m + n, block.rows, columns, block);
  }

  // From the whitened rows to those that were given.
  JMMSE_INLINE void unwhiten() {
    const DenseNoise& dense = x.in.dense;
    dense.unwhiten(s.gain.block(0, m));
    dense.unwhiten(s.multiplier.block(0, m));
    if (!back.R_bar.rows) return;
    find_precision(0, s.dense_precision);
    mirror(s.dense_precision);
    Matrix<Scalar> half = D.block(0, m).columns(0, m);
    fill(half, s.dense_precision);
    dense.unwhiten(half);
    fill(s.dense_precision, adjoint(half));
    dense.unwhiten(s.dense_precision);
  }

  const int n, m;
  Exchange x;
  Pullback back;
  RotatedPullback rotated;
  Sensitivity s;
  Matrix<Scalar> D;
};
