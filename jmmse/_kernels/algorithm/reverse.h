// Reverse-mode derivatives: the transpose of `tangent` in derivatives.py, in the same symbols.
// A bar marks a cotangent. JAX's are the conjugates of those here.
#pragma once

class Reverse {
 public:
  JMMSE_INLINE Reverse(Shape shape, Arena& arena) : n(shape.n), m(shape.m), k(m + n), shape(shape), x(shape, arena) {
    S = arena.take(n, n);
    T = arena.take(n, n);
    Sigma_bar = arena.take(n, n);
    d_bar = arena.take(k);
    mean_bar = arena.take(n);
    pull = arena.take(n);
    noise_bar = arena.take<Real>(m);
    scalars = arena.take<Real>(2);
    // These take over memory that the solve has finished with.
    V = x.A;
    gain = x.B;
    H_bar = x.in.H;
    multiplier = x.residual;
  }

  JMMSE_INLINE void run(Group& group) {
    x.factor_model(group);
    x.estimate();
    group.load_integers<int>(kStatus, scalars.block(0, 1));
    group.wait();
    failed = scalars(0) != 0;
    asked = everywhere(false);
    load_cotangent(group, kMeanBar, mean_bar);
    load_cotangent(group, kLogEvidenceBar, scalars.block(1, 1));
    Real evidence_bar = scalars(1) * kDensityPower;

    sensitivity(evidence_bar);
    through_mean_and_evidence(evidence_bar);
    if (shape.has(kCovBar)) through_cov(group);
    if (shape.has(kFactorBar)) through_factor(group);
    store_results(group);
  }

 private:
  // A loss that leaves a failed problem out gives it a cotangent of 0, or NaN if it uses `where`.
  // Any other asks for a derivative that does not exist.
  template <class E>
  JMMSE_INLINE void load_cotangent(Group& group, Slot slot, Matrix<E> bar) {
    if (!shape.has(slot)) return fill(bar, JMMSE_DO(int, int) { return E(0); });
    group.load(slot, bar);
    group.wait();
    if (JMMSE_COMPLEX) fill(bar, JMMSE_DO(int i, int j) { return conj(bar(i, j)); });
    if (!any(failed)) return;
    asked = asked | !all_of(0, bar.rows, JMMSE_DO(int i) {
      return all_of(0, bar.cols, JMMSE_DO(int j) { return (!is_finite(bar(i, j))) | (magnitude(bar(i, j)) == 0); });
    });
  }

  // 1 where row i is pivot j.
  JMMSE_INLINE Real is_pivot(int i, int j) const { return keep(x.step_of(i) == Real(j), Real(1)); }

  // λ and Γᴴ (as `gain`), and the part of Σ-bar that is -evidence_bar Π.
  JMMSE_INLINE void sensitivity(Real evidence_bar) {
    Matrix<Scalar> Y = x.B, YY = S;
    auto pivots = JMMSE_DO(int j, int i) { return is_pivot(i, j); };
    fill(Y, JMMSE_DO(int i, int j) { return keep(x.weight(i) != 0, Y(i, j) * x.weight(i)); });
    fill(pull, JMMSE_DO(int, int) { return Scalar(0); });
    add_adjoint_product(Y, x.residual, pull);
    each(0, k, JMMSE_DO(int i) {
      multiplier(i) = x.residual(i) * x.weight(i) - sum(0, n, JMMSE_DO(int j) { return pull(j) * is_pivot(i, j); });
    });
    fill(YY, JMMSE_DO(int, int) { return Scalar(0); });
    add_gram(k, n, Y, YY);
    mirror(YY);

    // V = (w A - pivotsᵀ YY pivot_sd) G⁻ᴴ, the adjoint of the V in derivatives.py.
    multiply(n, n, k, JMMSE_DO(int c, int j) { return conj(YY(c, j)); }, pivots, JMMSE_DO(int c, int i, Scalar value) {
      V(i, c) = x.A(i, c) * x.weight(i) - value * x.pivot_sd(c);
    });
    divide_by_adjoint(k, n, false, V, x.G, x.scale);

    each(0, m, JMMSE_DO(int i) {
      Real precision = abs2(x.weight(i)) + sum(0, n, JMMSE_DO(int j) { return real(YY(j, j)) * is_pivot(i, j) - abs2(V(i, j)); });
      noise_bar(i) = -evidence_bar * precision;
    });
    auto prior_pivots = JMMSE_DO(int j, int i) { return is_pivot(m + i, j); };
    multiply(n, n, n, JMMSE_DO(int c, int j) { return YY(j, c); }, prior_pivots, JMMSE_DO(int c, int i, Scalar value) {
      T(i, c) = value - Y(m + i, c) * (2 * x.weight(m + i));
    });
    multiply(n, n, n, T, prior_pivots, JMMSE_DO(int i, int j, Scalar value) { S(i, j) = value; });
    Matrix<Scalar> V_prior = V.block(m, n);
    multiply_lower(n, 0, n, false, V_prior, adjoint(V_prior), JMMSE_DO(int i, int j, Scalar value) {
      Scalar precision = (S(i, j) + conj(S(j, i))) * Real(0.5) - value + identity(i, j) * abs2(x.weight(m + i));
      Sigma_bar(i, j) = precision * -evidence_bar;
    });

    multiply(n, n, k, JMMSE_DO(int c, int j) { return conj(x.basis(c, j)); }, pivots,
             JMMSE_DO(int c, int i, Scalar value) { gain(i, c) = value; });
    multiply(k, n, n, V, adjoint(x.root), JMMSE_DO(int i, int c, Scalar value) { gain(i, c) = gain(i, c) + value; });
  }

  JMMSE_INLINE void through_mean_and_evidence(Real evidence_bar) {
    Matrix<Scalar> C = T;
    multiply_out(x.root, false, C);
    multiply_vector(0, n, 0, n, C, mean_bar, JMMSE_DO(int j, Scalar value) { pull(j) = value; });
    multiply_vector(0, k, 0, n, gain, mean_bar, JMMSE_DO(int i, Scalar value) {
      d_bar(i) = value - multiplier(i) * (2 * evidence_bar);
    });
    fill(H_bar, JMMSE_DO(int i, int j) {
      return multiplier(i) * conj(pull(j)) - d_bar(i) * conj(x.theta(j)) - gain(i, j) * (2 * evidence_bar);
    });
    auto outer = JMMSE_DO(int i, int j) { return (d_bar(i) + multiplier(i) * evidence_bar) * conj(multiplier(j)); };
    each(0, m, JMMSE_DO(int i) { noise_bar(i) = noise_bar(i) - real(outer(i, i)); });
    each(0, n, JMMSE_DO(int i) {
      loop(0, i + 1, JMMSE_DO(int j) {
        Sigma_bar(i, j) = Sigma_bar(i, j) - (outer(m + i, m + j) + conj(outer(m + j, m + i))) * Real(0.5);
      });
    });
  }

  JMMSE_INLINE void through_cov(Group& group) {
    load_cotangent(group, kCovBar, S);
    each(0, n, JMMSE_DO(int i) { loop(0, i + 1, JMMSE_DO(int j) { S(i, j) = (S(i, j) + conj(S(j, i))) * Real(0.5); }); });
    through_sandwich(T);
  }

  // dF = F Φ(F⁻¹ dC F⁻ᴴ), so this is through_cov in the coordinates that F whitens.
  JMMSE_INLINE void through_factor(Group& group) {
    Matrix<Scalar> F = x.G;
    group.load(kPosteriorFactor, F);
    load_cotangent(group, kFactorBar, T);
    Mask regular = all_of(0, n, JMMSE_DO(int j) { return real(F(j, j)) > 0; });
    fill(F, JMMSE_DO(int i, int j) { return select(regular, F(i, j), identity(i, j)); });
    each(0, n, JMMSE_DO(int j) { x.scale(j) = 1 / real(F(j, j)); });
    multiply_lower(n, 0, n, false, adjoint(F), T, JMMSE_DO(int i, int j, Scalar value) {
      S(i, j) = keep(regular, (i == j ? Scalar(real(value)) : value) * Real(0.5));
    });
    divide_by_adjoint(k, n, false, gain, F, x.scale);
    fill(T, adjoint(F));
    through_sandwich(T);
  }

  // The transpose of Γ dΣ Γᴴ - 2 Γ dH rightᴴ, for the Hermitian cotangent in the lower triangle of S.
  JMMSE_OUTLINE void through_sandwich(Matrix<Scalar> right) {
    mirror(S);
    multiply(k, n, n, gain, S, JMMSE_DO(int i, int j, Scalar value) { V(i, j) = value; });
    multiply(m, n, n, V, right, JMMSE_DO(int i, int j, Scalar value) { H_bar(i, j) = H_bar(i, j) - value * Real(2); });
    each(0, m, JMMSE_DO(int i) {
      noise_bar(i) = noise_bar(i) + sum(0, n, JMMSE_DO(int j) { return real(V(i, j) * conj(gain(i, j))); });
    });
    multiply_lower(n, 0, n, false, V.block(m, n), adjoint(gain.block(m, n)),
                   JMMSE_DO(int i, int j, Scalar value) { Sigma_bar(i, j) = Sigma_bar(i, j) + value; });
  }

  JMMSE_INLINE void store_results(Group& group) {
    Matrix<Scalar> Z = x.prior.Z;
    auto seen = JMMSE_DO(int i) { return x.in.seen(i); };
    auto always = JMMSE_DO(int) { return everywhere(true); };
    multiply_vector(0, n, 0, n, adjoint(Z), d_bar.block(m, n), JMMSE_DO(int j, Scalar value) { pull(j) = value; });
    store(group, kPriorMeanBar, pull, always);
    store(group, kHBar, H_bar, seen);
    store(group, kYBar, d_bar.block(0, m), seen);
    store(group, kNoiseBar, noise_bar, seen);
    if (shape.prior_form == kDiagonal) {
      each(0, n, JMMSE_DO(int j) { x.scale(j) = real(Sigma_bar(j, j)); });
      return store(group, kPriorBar, x.scale, always);
    }
    mirror(Sigma_bar);
    multiply(n, n, n, adjoint(Z), Sigma_bar, JMMSE_DO(int i, int j, Scalar value) { S(i, j) = value; });
    if (shape.prior_form == kDense || shape.has(kSlackBar)) {
      multiply(n, n, n, S, Z, JMMSE_DO(int i, int j, Scalar value) { T(i, j) = value; });
      store(group, shape.prior_form == kDense ? kPriorBar : kSlackBar, T, always);
    }
    if (shape.prior_form == kDense) return;
    // L-bar = 2 Zᴴ Σ-bar (Z L), a column at a time so that it can take the place of Z L.
    Matrix<Scalar> ZL = x.in.prior_matrix();
    for (int c = 0; c < ZL.cols; ++c) {
      each(0, n, JMMSE_DO(int j) { pull(j) = ZL(j, c) * Real(2); });
      multiply_vector(0, n, 0, n, S, pull, JMMSE_DO(int i, Scalar value) { ZL(i, c) = value; });
    }
    store(group, kPriorBar, ZL, always);
  }

  template <class E, class Counts>
  JMMSE_INLINE void store(Group& group, Slot slot, Matrix<E> bar, Counts counts) {
    if (!shape.has(slot)) return;
    E instead(keep(asked, Real(not_a_number())));
    fill(bar, JMMSE_DO(int i, int j) { return select(failed, instead, keep(counts(i), conj(bar(i, j)))); });
    group.store(slot, bar);
  }

  const int n, m, k;
  const Shape shape;
  Exchange x;
  Matrix<Scalar> V, gain, multiplier, pull, S, T;        // S and T are spare
  Matrix<Scalar> mean_bar, d_bar, H_bar, Sigma_bar;  // of Σ, the lower triangle of the prior's block
  Matrix<Real> noise_bar, scalars;
  Mask failed, asked;
};
