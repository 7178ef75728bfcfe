// The transpose of `tangents` in rule.py, in the same symbols.
// A bar marks a cotangent. JAX's are the conjugates of those here.
#pragma once

// What a path has found, as views of its memory.
struct Sensitivity {
  Matrix<Scalar> mean, multiplier;  // θ and λ
  Matrix<Scalar> posterior_root;    // any factor of C
  Matrix<Scalar> gain;              // Γᴴ
  Matrix<Real> precision;           // the diagonal of the observations' block of Π
  Matrix<Scalar> prior_precision;   // the lower triangle of the prior's block of Π
  Matrix<Scalar> Z, root;           // the second is Z L, for a prior given as a factor L
  Matrix<Real> sd;                  // of each of the k rows; infinite where it is missing or flat
  Matrix<Scalar> dense_precision;   // the lower triangle of the observations' block of Π, if R-bar is wanted
};

// What a path needs for the derivatives of a prior's slopes. The fast path takes no slopes, and leaves it empty.
struct Slant {
  Matrix<Scalar> Z_bar, prior_mean;
  Mask is_slanted;
};

class Pullback {
 public:
  // `spent` is m x n memory that the path has finished with by the time that the sensitivity is known.
  JMMSE_INLINE Pullback(Shape shape, Matrix<Scalar> spent, Arena& arena)
      : n(shape.n), m(shape.m), k(m + n), shape(shape), H_bar(spent) {
    noise_bar = arena.take<Real>(m);
    int dense_rows = shape.has_dense_noise() && shape.has(kNoiseBar) ? m : 0;
    R_bar = arena.take(dense_rows, dense_rows);
    Sigma_bar = arena.take(n, n);
    F = arena.take(has_factor() ? n : 0, n);
    F_bar = arena.take(has_factor() ? n : 0, n);
    d_bar = arena.take(k);
    mean_bar = arena.take(n);
    cov = arena.take(n, n);
    cov_bar = arena.take(n, n);
    gain_bar = arena.take(has_cov() ? k : 0, n);
    prior_bar = arena.take(n, shape.prior_cols > n ? shape.prior_cols : n);
    pull = arena.take(n);
    column = arena.take<Real>(n);
  }

  // Whether the posterior's factor or slack has a cotangent.
  JMMSE_INLINE bool has_factor() const { return shape.has(kPosteriorFactor); }

  // The rows of X = [H; Z] that have a cotangent, and that cotangent.
  JMMSE_INLINE int moving_rows() const { return m + slant.Z_bar.rows; }
  JMMSE_INLINE Scalar& X_bar(int i, int j) const { return i < m ? H_bar(i, j) : slant.Z_bar(i - m, j); }

  JMMSE_OUTLINE void load(Group& group) {
    Matrix<Real> number = column.block(0, 1);
    group.load_as<int>(kStatus, number);
    group.wait();
    failed = number(0) != 0;
    asked = everywhere(false);
    load_cotangent(group, kLogEvidenceBar, number);
    log_det_bar = number(0) * -kDensityPower;
    load_cotangent(group, kChi2Bar, number);
    chi2_bar = log_det_bar + number(0);
    load_cotangent(group, kMeanBar, mean_bar);
    regular = everywhere(true);
    if (!has_cov()) return;
    load_hermitian_cotangent(group, kCovBar, cov_bar);
    load_cotangent(group, kVarBar, column);
    each(0, n, [&](int j) INLINED { cov_bar(j, j) = cov_bar(j, j) + Scalar(column(j)); });
    if (!has_factor()) return;
    group.load(kPosteriorFactor, F);
    group.wait();
    load_cotangent(group, kPosteriorFactorBar, F_bar);
    regular = is_regular(F, kRegularPivot);
    add_regular_factor();
  }

  // Sets the cotangents of H, d and Σ, but for the share of a factor that is not regular.
  JMMSE_OUTLINE void pull_back(const Sensitivity& s) {
    multiply_out(s.posterior_root, false, cov);
    through_mean_and_evidence(s);
    if (has_cov()) through_cov(s);
    mirror(Sigma_bar);
  }

  // `root_bar` and `slack_bar`, in the prior's innovations, are what a factor that is not regular adds. They may be
  // empty.
  JMMSE_OUTLINE void store(Group& group, const Sensitivity& s, Matrix<Scalar> root_bar, Matrix<Scalar> slack_bar) {
    auto observed = [&](int i) INLINED { return s.sd(i) != infinity(); };
    auto always = [&](int) INLINED { return everywhere(true); };
    multiply_vector(0, n, 0, n, adjoint(s.Z), d_bar.block(m, n), [&](int j, Scalar value) INLINED { pull(j) = value; });
    store_cotangent(group, kPriorMeanBar, pull, always);
    store_cotangent(group, kHBar, H_bar, observed);
    store_cotangent(group, kYBar, d_bar.block(0, m), observed);
    if (shape.has_dense_noise()) {
      mirror(R_bar);
      store_cotangent(group, kNoiseBar, R_bar, observed);
    } else {
      store_cotangent(group, kNoiseBar, noise_bar, observed);
    }
    if (shape.prior_form == kDiagonal) {
      each(0, n, [&](int j) INLINED { column(j) = real(Sigma_bar(j, j)) * abs2(s.Z(j, j)); });
      return store_cotangent(group, kPriorBar, column, always);
    }

    Matrix<Scalar> left = cov, result = prior_bar.columns(0, n);  // C has served its turn
    auto out_of_innovations = [&](Slot slot, auto bar) INLINED {
      multiply(n, n, n, adjoint(s.Z), bar, into(left));
      multiply(n, n, n, left, s.Z, into(result));
      store_cotangent(group, slot, result, always);
    };
    if (shape.has(kPriorBar) && shape.has_factor_prior()) {  // Zᴴ(2 Σ-bar Z L + root-bar)
      Matrix<Scalar> L_bar = prior_bar.columns(0, shape.prior_cols);
      multiply(n, n, n, adjoint(s.Z), Sigma_bar, into(left));
      multiply(n, n, L_bar.cols, left, s.root,
               [&](int i, int c, Scalar value) INLINED { L_bar(i, c) = value * Real(2); });
      multiply(root_bar.rows, n, L_bar.cols, adjoint(s.Z), root_bar,
               [&](int i, int c, Scalar value) INLINED { L_bar(i, c) = L_bar(i, c) + value; });
      if (shape.prior_form == kTriangular) through_flat_columns(s, L_bar);
      store_cotangent(group, kPriorBar, L_bar, always);
    }
    fill(slack_bar, [&](int i, int j) INLINED { return Sigma_bar(i, j) = Sigma_bar(i, j) + slack_bar(i, j); });
    Slot of_matrix = shape.prior_form == kDense ? kPriorBar : kSlackBar;
    if (shape.has(of_matrix)) out_of_innovations(of_matrix, Sigma_bar);
  }

  JMMSE_INLINE void load_hermitian_cotangent(Group& group, Slot slot, Matrix<Scalar> bar) {
    load_cotangent(group, slot, bar);
    each(0, n, [&](int i) INLINED {
      loop(0, i + 1, [&](int j) INLINED { bar(i, j) = (bar(i, j) + conj(bar(j, i))) * Real(0.5); });
    });
    mirror(bar);
  }

  const int n, m, k;
  const Shape shape;
  Matrix<Scalar> H_bar;
  Matrix<Real> noise_bar;    // of diagonal noise
  Matrix<Scalar> R_bar;      // of dense noise, in its lower triangle. It may take the place of the precision.
  Matrix<Scalar> Sigma_bar;  // of the prior's block of Σ
  Matrix<Scalar> F, F_bar;   // the posterior's factor as it was stored
  Mask failed, regular;
  Slant slant = {};

 private:
  // dZ = -Z dS. The rows of the flat coordinates are no part of the prior.
  JMMSE_INLINE void through_flat_columns(const Sensitivity& s, Matrix<Scalar> L_bar) {
    auto is_flat = [&](int j) INLINED { return s.sd(m + j) == infinity(); };
    multiply(slant.Z_bar.rows, n, n, adjoint(s.Z), slant.Z_bar, [&](int i, int j, Scalar value) INLINED {
      L_bar(i, j) = keep(!is_flat(i), L_bar(i, j) - keep(slant.is_slanted & is_flat(j), value));
    });
  }

  JMMSE_INLINE bool has_cov() const { return shape.has(kCovBar) || shape.has(kVarBar) || has_factor(); }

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

  // dF = F Φ(F⁻¹ dC F⁻ᴴ), so a regular factor adds F⁻ᴴ Φ*(FᴴF-bar) F⁻¹ to C-bar.
  JMMSE_INLINE void add_regular_factor() {
    Matrix<Scalar> whitener = cov, whitened_bar = Sigma_bar, half = prior_bar.columns(0, n);  // none is in use yet
    multiply_lower(n, 0, n, false, adjoint(F), F_bar, [&](int i, int j, Scalar value) INLINED {
      whitened_bar(i, j) = (i == j ? Scalar(real(value)) : value) * Real(0.5);
    });
    mirror(whitened_bar);
    solve_for_identity(F, column, whitener);
    multiply(n, n, n, whitener, whitened_bar, into(half));
    multiply(n, n, n, half, adjoint(whitener),
             [&](int i, int j, Scalar value) INLINED { cov_bar(i, j) = cov_bar(i, j) + keep(regular, value); });
  }

  JMMSE_INLINE void through_mean_and_evidence(const Sensitivity& s) {
    multiply_vector(0, n, 0, n, cov, mean_bar, [&](int j, Scalar value) INLINED { pull(j) = value; });
    multiply_vector(0, k, 0, n, s.gain, mean_bar,
                    [&](int i, Scalar value) INLINED { d_bar(i) = value + s.multiplier(i) * (2 * chi2_bar); });
    auto of_row = [&](int i, int j, Scalar theta) INLINED {
      return s.multiplier(i) * conj(pull(j)) - d_bar(i) * conj(theta) + s.gain(i, j) * (2 * log_det_bar);
    };
    fill(H_bar, [&](int i, int j) INLINED { return of_row(i, j, s.mean(j)); });
    fill(slant.Z_bar, [&](int i, int j) INLINED { return of_row(m + i, j, s.mean(j) - slant.prior_mean(j)); });
    auto outer = [&](int i, int j) INLINED { return (s.multiplier(i) * chi2_bar - d_bar(i)) * conj(s.multiplier(j)); };
    each(0, m, [&](int i) INLINED { noise_bar(i) = s.precision(i) * log_det_bar + real(outer(i, i)); });
    auto of_block = [&](int first, Matrix<Scalar> precision, Matrix<Scalar> bar) INLINED {
      each(0, bar.rows, [&](int i) INLINED {
        loop(0, i + 1, [&](int j) INLINED {
          Scalar both = outer(first + i, first + j) + conj(outer(first + j, first + i));
          bar(i, j) = precision(i, j) * log_det_bar + both * Real(0.5);
        });
      });
    };
    of_block(0, s.dense_precision, R_bar);
    of_block(m, s.prior_precision, Sigma_bar);
  }

  // The transpose of dC = Γ dΣ Γᴴ - Γ dX C - (Γ dX C)ᴴ.
  JMMSE_INLINE void through_cov(const Sensitivity& s) {
    multiply(k, n, n, s.gain, cov_bar, into(gain_bar));
    multiply(moving_rows(), n, n, gain_bar, cov,
             [&](int i, int j, Scalar value) INLINED { X_bar(i, j) = X_bar(i, j) - value * Real(2); });
    each(0, m, [&](int i) INLINED {
      noise_bar(i) = noise_bar(i) + sum(0, n, [&](int j) INLINED { return real(gain_bar(i, j) * conj(s.gain(i, j))); });
    });
    multiply_lower(R_bar.rows, 0, n, false, gain_bar, adjoint(s.gain),
                   [&](int i, int j, Scalar value) INLINED { R_bar(i, j) = R_bar(i, j) + value; });
    multiply_lower(n, 0, n, false, gain_bar.block(m, n), adjoint(s.gain.block(m, n)),
                   [&](int i, int j, Scalar value) INLINED { Sigma_bar(i, j) = Sigma_bar(i, j) + value; });
  }

  template <class E, class Counts>
  JMMSE_INLINE void store_cotangent(Group& group, Slot slot, Matrix<E> bar, Counts counts) {
    if (!shape.has(slot)) return;
    E instead(keep(asked, Real(not_a_number())));
    fill(bar, [&](int i, int j) INLINED { return select(failed, instead, keep(counts(i), conj(bar(i, j)))); });
    group.store(slot, bar);
  }

  Matrix<Scalar> mean_bar, cov_bar, d_bar, prior_bar;
  Matrix<Scalar> cov, gain_bar, pull;  // C, Γᴴ C-bar, and C θ-bar
  Matrix<Real> column;                 // scratch
  Real log_det_bar, chi2_bar;
  Mask asked;
};
