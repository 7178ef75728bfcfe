// Reverse-mode derivatives. Each path solves again, so that only the inputs are saved for it.
#pragma once

// A row that explains nearly all of itself, leverage near 1, leaves a residual that is mostly rounding.
constexpr Float kMaxLeverage = 0.99;

// For problems that the fast path accepts. The prior's rows are Z = L⁻¹, each with sd 1.
class FastReverse {
 public:
  JMMSE_INLINE FastReverse(Shape shape, Arena& arena) : n(shape.n), m(shape.m), fast(shape, arena), back(shape, arena) {
    back.gain = arena.take(m + n, n);
    back.V = arena.take(m + n, n);
    back.multiplier = arena.take(m + n);
    back.Z = arena.take(n, n);
    back.theta = fast.in.mean;
    back.root = fast.L;
    back.ZL = fast.in.prior_matrix();
    back.seen_weight = fast.in.variance;
    back.H_bar = fast.A;
  }

  // Returns whether the careful path has work to do in this group.
  JMMSE_INLINE bool run(Group& group) {
    Mask accepted = fast.solve(group);
    back.load(group);
    accepted = accepted & whiten_prior(group);
    accepted = (accepted & sensitivity()) | back.failed;
    fast.result(0) = select(accepted, Real(kOk), Real(kRetryModel));
    group.store_integers(kRetry, fast.result.block(0, 1));
    if (!any(accepted)) return true;
    back.finish(group, [&](Mask regular) INLINED {
      fill(back.gain, [&](int i, int j) INLINED { return select(regular, back.V(i, j), back.gain(i, j)); });
      return regular;
    });
    return any(!accepted);
  }

 private:
  JMMSE_INLINE Mask whiten_prior(Group& group) {
    Matrix<Scalar> L = fast.L, Z = back.Z, ZL = back.ZL;
    Matrix<Real> inverse = fast.spare;
    each(0, n, [&](int j) INLINED { inverse(j) = 1 / real(L(j, j)); });
    fill(back.S, [&](int i, int j) INLINED { return identity(i, j); });
    divide_by_adjoint(n, n, true, back.S, L, inverse);
    fill(Z, adjoint(back.S));
    Form form = fast.in.shape.prior_form;
    if (form == kTriangular) fill(ZL, [&](int i, int j) INLINED { return identity(i, j); });
    if (form == kFactor) {
      group.load(kPrior, ZL);
      group.wait();
      divide_by_adjoint(
          ZL.cols, n, false, [&](int c, int i) INLINED -> Scalar& { return ZL(i, c); },
          [&](int i, int j) INLINED { return conj(L(i, j)); }, inverse);
    }
    return team_all(n, [&](int i) INLINED {
      return abs2(L(i, i)) > sum(0, i, [&](int j) INLINED { return abs2(L(i, j)); }) * kMinPriorPivot;
    });
  }

  // With T = G⁻ᴴ, [A T; T] has orthonormal columns. Weighted, it is V = (F⁻¹Γ)ᴴ, and Π = weight² - V Vᴴ.
  JMMSE_INLINE Mask sensitivity() {
    Matrix<Scalar> Q = fast.A, T = back.V.block(m, n), F = fast.L, M = fast.M;
    Matrix<Real> penalty = fast.penalty, informed = fast.spare;
    auto G = fast.reversed(M);
    // 1 - T_jj², without the subtraction that would lose it when the data are weak.
    each(0, n, [&](int j) INLINED {
      Real own = long_sum(m, [&](int i) INLINED { return abs2(Q(i, j)); });
      informed(j) = (own - sum(j + 1, n, [&](int c) INLINED { return abs2(M(j, c)); })) * abs2(fast.scale(n - 1 - j));
    });
    fill(T, [&](int i, int j) INLINED { return identity(i, j) * penalty(i); });
    divide_by_adjoint(n, n, true, fast.reversed(T), G, fast.scale);
    divide_by_adjoint(n, n, true, fast.reversed(F), G, fast.scale);
    divide_by_adjoint(m, n, false, [&](int i, int j) INLINED -> Scalar& { return Q(i, n - 1 - j); }, G, fast.scale);

    fill(back.V.block(0, m), [&](int i, int j) INLINED { return Q(i, j) * fast.weight(i); });
    each_pair(tiles(m + n, kTile), tiles(n, kTile), [&](int i, int j) INLINED {
      tile<kTile, kTile>(i * kTile, j * kTile, m + n, n, 0, smaller((j + 1) * kTile, n), back.V, adjoint(F),
                         [&](int row, int col, Scalar value) INLINED { back.gain(row, col) = value; });
    });
    multiply_lower(n, 0, n, true, T, adjoint(T),
                   [&](int i, int j, Scalar value) INLINED { back.Sigma_bar(i, j) = value * back.evidence_bar; });
    each(0, n, [&](int j) INLINED {
      Real precision = informed(j) * penalty(j) - sum(0, j, [&](int c) INLINED { return abs2(T(j, c)); });
      back.Sigma_bar(j, j) = Scalar(-back.evidence_bar * precision);
      back.multiplier(m + j) = fast.z(j) * -penalty(j);
    });
    each(0, m, [&](int i) INLINED { back.noise_bar(i) = sum(0, n, [&](int j) INLINED { return abs2(Q(i, j)); }); });
    Mask modest = team_all(m, [&](int i) INLINED { return back.noise_bar(i) <= kMaxLeverage; });
    each(0, m, [&](int i) INLINED {
      back.noise_bar(i) = -back.evidence_bar * abs2(fast.weight(i)) * (1 - back.noise_bar(i));
      back.multiplier(i) = fast.in.y(i) * fast.weight(i);
    });
    return modest;
  }

  const int n, m;
  Fast fast;
  Pullback back;
};

// For any problem: `sensitivity` in derivatives.py.
class CarefulReverse {
 public:
  JMMSE_INLINE CarefulReverse(Shape shape, Arena& arena)
      : n(shape.n), m(shape.m), k(m + n), x(shape, arena), back(shape, arena) {
    back.gain = x.B;
    back.V = x.A;
    back.multiplier = x.residual;
    back.Z = x.prior.Z;
    back.theta = x.theta;
    back.root = x.root;
    back.ZL = x.in.prior_matrix();
    back.seen_weight = x.in.variance;
    back.H_bar = x.in.H;
  }

  JMMSE_INLINE void run(Group& group) {
    x.factor_model(group);
    x.estimate();
    back.load(group);
    sensitivity();
    each(0, m, [&](int i) INLINED { back.seen_weight(i) = keep(x.in.seen(i), Real(1)); });
    back.finish(group, [&](Mask regular) INLINED { return whiten_gain(regular); });
  }

 private:
  // F⁻¹Γ = Q root⁻¹Γ, where root = F Q. See `whitened_gain` in derivatives.py.
  JMMSE_INLINE Mask whiten_gain(Mask regular) {
    Matrix<Scalar> V = back.V, gain = back.gain, none = {x.root.data, n, 0, 0};
    multiply(
        n, n, k, [&](int c, int j) INLINED { return x.G(j, c) * ratio_or_zero(1, x.pivot_sd(j)); },
        [&](int j, int i) INLINED { return is_pivot(i, j); },
        [&](int c, int i, Scalar value) INLINED { V(i, c) = V(i, c) + value; });
    x.prior.work.run(x.root, none, none, x.spread, false);
    regular = regular & all_of(0, n, [&](int j) INLINED { return x.pivot_sd(j) > 0; });
    multiply(k, n, n, V, adjoint(x.root), [&](int i, int c, Scalar value) INLINED {
      gain(i, c) = select(regular, value * x.prior.work.inverse(c), gain(i, c));
    });
    return regular;
  }

  // 1 where row i is pivot j.
  JMMSE_INLINE Real is_pivot(int i, int j) const { return keep(x.step_of(i) == Real(j), Real(1)); }

  JMMSE_INLINE void sensitivity() {
    Matrix<Scalar> Y = x.B, YY = back.S, S = back.S, T = back.T, V = back.V, gain = back.gain, pull = back.pull;
    auto pivots = [&](int j, int i) INLINED { return is_pivot(i, j); };
    fill(Y, [&](int i, int j) INLINED { return keep(x.weight(i) != 0, Y(i, j) * x.weight(i)); });
    fill(pull, [&](int, int) INLINED { return Scalar(0); });
    add_adjoint_product(Y, x.residual, pull);
    each(0, k, [&](int i) INLINED {
      back.multiplier(i) =
          x.residual(i) * x.weight(i) - sum(0, n, [&](int j) INLINED { return pull(j) * is_pivot(i, j); });
    });
    fill(YY, [&](int, int) INLINED { return Scalar(0); });
    add_gram(k, n, Y, YY);
    mirror(YY);

    // V = (w A - pivotsᵀ YY pivot_sd) G⁻ᴴ, the adjoint of the V in derivatives.py.
    multiply(
        n, n, k, [&](int c, int j) INLINED { return conj(YY(c, j)); }, pivots,
        [&](int c, int i, Scalar value) INLINED { V(i, c) = x.A(i, c) * x.weight(i) - value * x.pivot_sd(c); });
    divide_by_adjoint(k, n, false, V, x.G, x.scale);

    each(0, m, [&](int i) INLINED {
      Real precision =
          abs2(x.weight(i)) + sum(0, n, [&](int j) INLINED { return real(YY(j, j)) * is_pivot(i, j) - abs2(V(i, j)); });
      back.noise_bar(i) = -back.evidence_bar * precision;
    });
    auto prior_pivots = [&](int j, int i) INLINED { return is_pivot(m + i, j); };
    multiply(
        n, n, n, [&](int c, int j) INLINED { return YY(j, c); }, prior_pivots,
        [&](int c, int i, Scalar value) INLINED { T(i, c) = value - Y(m + i, c) * (2 * x.weight(m + i)); });
    multiply(n, n, n, T, prior_pivots, [&](int i, int j, Scalar value) INLINED { S(i, j) = value; });
    Matrix<Scalar> V_prior = V.block(m, n);
    multiply_lower(n, 0, n, false, V_prior, adjoint(V_prior), [&](int i, int j, Scalar value) INLINED {
      Scalar precision = (S(i, j) + conj(S(j, i))) * Real(0.5) - value + identity(i, j) * abs2(x.weight(m + i));
      back.Sigma_bar(i, j) = precision * -back.evidence_bar;
    });

    multiply(
        n, n, k, [&](int c, int j) INLINED { return conj(x.basis(c, j)); }, pivots,
        [&](int c, int i, Scalar value) INLINED { gain(i, c) = value; });
    multiply(k, n, n, V, adjoint(x.root), [&](int i, int c, Scalar value) INLINED { gain(i, c) = gain(i, c) + value; });
  }

  const int n, m, k;
  Exchange x;
  Pullback back;
};
