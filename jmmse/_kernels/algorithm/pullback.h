// The transpose of `tangent` in derivatives.py, in the same symbols, once the sensitivities are known.
// A bar marks a cotangent. JAX's are the conjugates of those here.
#pragma once

class Pullback {
 public:
  JMMSE_INLINE Pullback(Shape shape, Arena& arena) : n(shape.n), m(shape.m), k(m + n), shape(shape) {
    S = arena.take(n, n);
    T = arena.take(n, n);
    F = arena.take(shape.has(kFactorBar) ? n : 0, n);
    Sigma_bar = arena.take(n, n);
    noise_bar = arena.take<Real>(m);
    d_bar = arena.take(k);
    mean_bar = arena.take(n);
    pull = arena.take(n);
    scale = arena.take<Real>(n);
    scalars = arena.take<Real>(2);
  }

  JMMSE_OUTLINE void load(Group& group) {
    group.load_integers<int>(kStatus, scalars.block(0, 1));
    group.wait();
    failed = scalars(0) != 0;
    asked = everywhere(false);
    load_cotangent(group, kMeanBar, mean_bar);
    load_cotangent(group, kLogEvidenceBar, scalars.block(1, 1));
    evidence_bar = scalars(1) * kDensityPower;
  }

  // Where the posterior's factor F is regular, `whiten_gain(regular)` must replace `gain` by
  // (F⁻¹Γ)ᴴ, and return where it did.
  template <class WhitenGain>
  JMMSE_INLINE void finish(Group& group, WhitenGain whiten_gain) {
    through_mean_and_evidence();
    Mask whitened = everywhere(false);
    if (shape.has(kFactorBar)) {
      group.load(kPosteriorFactor, F);
      group.wait();
      whitened = whiten_gain(all_of(0, n, [&](int j) INLINED { return real(F(j, j)) > 0; }));
    }
    if (shape.has(kCovBar) || shape.has(kFactorBar)) through_cov(group, whitened);
    store_results(group);
  }

  // What a path sets between `load` and `finish`. All of it is then overwritten.
  Matrix<Scalar> theta, root, multiplier, Z;
  Matrix<Scalar> gain;       // Γᴴ
  Matrix<Scalar> ZL;         // for a prior given as a factor L
  Matrix<Real> seen_weight;  // 0 where y is not observed
  Matrix<Real> noise_bar;    // these two start as -evidence_bar Π
  Matrix<Scalar> Sigma_bar;  // the lower triangle of the prior's block
  Matrix<Scalar> V, H_bar;   // memory that the path has finished with

  Matrix<Scalar> S, T, pull;  // spare
  Real evidence_bar;
  Mask failed;

 private:
  // A loss that leaves a failed problem out gives it a cotangent of 0, or NaN if it uses `where`.
  // Any other asks for a derivative that does not exist.
  template <class E>
  JMMSE_INLINE void load_cotangent(Group& group, Slot slot, Matrix<E> bar) {
    if (!shape.has(slot)) return fill(bar, [&](int, int) INLINED { return E(0); });
    group.load(slot, bar);
    group.wait();
    if (JMMSE_COMPLEX) fill(bar, [&](int i, int j) INLINED { return conj(bar(i, j)); });
    if (!any(failed)) return;
    asked = asked | !all_of(0, bar.rows, [&](int i) INLINED {
              return all_of(0, bar.cols,
                            [&](int j) INLINED { return (!is_finite(bar(i, j))) | (magnitude(bar(i, j)) == 0); });
            });
  }

  JMMSE_OUTLINE void through_mean_and_evidence() {
    Matrix<Scalar> C = T;
    multiply_out(root, false, C);
    multiply_vector(0, n, 0, n, C, mean_bar, [&](int j, Scalar value) INLINED { pull(j) = value; });
    multiply_vector(0, k, 0, n, gain, mean_bar,
                    [&](int i, Scalar value) INLINED { d_bar(i) = value - multiplier(i) * (2 * evidence_bar); });
    fill(H_bar, [&](int i, int j) INLINED {
      return multiplier(i) * conj(pull(j)) - d_bar(i) * conj(theta(j)) - gain(i, j) * (2 * evidence_bar);
    });
    auto outer = [&](int i, int j) INLINED { return (d_bar(i) + multiplier(i) * evidence_bar) * conj(multiplier(j)); };
    each(0, m, [&](int i) INLINED { noise_bar(i) = noise_bar(i) - real(outer(i, i)); });
    each(0, n, [&](int i) INLINED {
      loop(0, i + 1, [&](int j) INLINED {
        Sigma_bar(i, j) = Sigma_bar(i, j) - (outer(m + i, m + j) + conj(outer(m + j, m + i))) * Real(0.5);
      });
    });
  }

  JMMSE_OUTLINE void through_cov(Group& group, Mask whitened) {
    load_cotangent(group, kCovBar, S);
    each(0, n, [&](int i) INLINED {
      loop(0, i + 1, [&](int j) INLINED { S(i, j) = (S(i, j) + conj(S(j, i))) * Real(0.5); });
    });
    if (shape.has(kFactorBar)) add_factor(group, whitened);
    through_sandwich(T);
  }

  // dF = F Φ(F⁻¹ dC F⁻ᴴ). Where F is regular, this moves the sandwich to the coordinates that F
  // whitens, and adds the factor's cotangent there.
  JMMSE_INLINE void add_factor(Group& group, Mask regular) {
    Matrix<Scalar> F_bar = root;
    load_cotangent(group, kFactorBar, F_bar);
    mirror(S);
    multiply(n, n, n, S, F, [&](int i, int j, Scalar value) INLINED { F_bar(i, j) = F_bar(i, j) + value * Real(2); });
    multiply_lower(n, 0, n, false, adjoint(F), F_bar, [&](int i, int j, Scalar value) INLINED {
      S(i, j) = select(regular, (i == j ? Scalar(real(value)) : value) * Real(0.5), S(i, j));
    });
    fill(T, [&](int i, int j) INLINED { return select(regular, conj(F(j, i)), T(i, j)); });
  }

  // The transpose of Γ dΣ Γᴴ - 2 Γ dH rightᴴ, for the Hermitian cotangent in the lower triangle of S.
  JMMSE_INLINE void through_sandwich(Matrix<Scalar> right) {
    mirror(S);
    multiply(k, n, n, gain, S, [&](int i, int j, Scalar value) INLINED { V(i, j) = value; });
    multiply(m, n, n, V, right,
             [&](int i, int j, Scalar value) INLINED { H_bar(i, j) = H_bar(i, j) - value * Real(2); });
    each(0, m, [&](int i) INLINED {
      noise_bar(i) = noise_bar(i) + sum(0, n, [&](int j) INLINED { return real(V(i, j) * conj(gain(i, j))); });
    });
    multiply_lower(n, 0, n, false, V.block(m, n), adjoint(gain.block(m, n)),
                   [&](int i, int j, Scalar value) INLINED { Sigma_bar(i, j) = Sigma_bar(i, j) + value; });
  }

  JMMSE_OUTLINE void store_results(Group& group) {
    auto seen = [&](int i) INLINED { return seen_weight(i) != 0; };
    auto always = [&](int) INLINED { return everywhere(true); };
    multiply_vector(0, n, 0, n, adjoint(Z), d_bar.block(m, n), [&](int j, Scalar value) INLINED { pull(j) = value; });
    store(group, kPriorMeanBar, pull, always);
    store(group, kHBar, H_bar, seen);
    store(group, kYBar, d_bar.block(0, m), seen);
    store(group, kNoiseBar, noise_bar, seen);
    if (shape.prior_form == kDiagonal) {
      each(0, n, [&](int j) INLINED { scale(j) = real(Sigma_bar(j, j)) * abs2(Z(j, j)); });
      return store(group, kPriorBar, scale, always);
    }
    mirror(Sigma_bar);
    multiply(n, n, n, adjoint(Z), Sigma_bar, [&](int i, int j, Scalar value) INLINED { S(i, j) = value; });
    if (shape.prior_form == kDense || shape.has(kSlackBar)) {
      multiply(n, n, n, S, Z, [&](int i, int j, Scalar value) INLINED { T(i, j) = value; });
      store(group, shape.prior_form == kDense ? kPriorBar : kSlackBar, T, always);
    }
    if (shape.prior_form == kDense) return;
    // L-bar = 2 Zᴴ Σ-bar (Z L), a column at a time so that it can take the place of Z L.
    for (int c = 0; c < ZL.cols; ++c) {
      each(0, n, [&](int j) INLINED { pull(j) = ZL(j, c) * Real(2); });
      multiply_vector(0, n, 0, n, S, pull, [&](int i, Scalar value) INLINED { ZL(i, c) = value; });
    }
    store(group, kPriorBar, ZL, always);
  }

  template <class E, class Counts>
  JMMSE_INLINE void store(Group& group, Slot slot, Matrix<E> bar, Counts counts) {
    if (!shape.has(slot)) return;
    E instead(keep(asked, Real(not_a_number())));
    fill(bar, [&](int i, int j) INLINED { return select(failed, instead, keep(counts(i), conj(bar(i, j)))); });
    group.store(slot, bar);
  }

  const int n, m, k;
  const Shape shape;
  Matrix<Scalar> F, mean_bar, d_bar;
  Matrix<Real> scale, scalars;
  Mask asked;
};
