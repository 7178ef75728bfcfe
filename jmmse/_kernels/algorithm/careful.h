// The careful path: solves what the fast path rejected, or says why there is no answer.
#pragma once

class Careful {
 public:
  JMMSE_INLINE Careful(Shape shape, Arena& arena)
      : n(shape.n), m(shape.m), x(shape, arena), result(arena.take<Real>(2)) {}

  JMMSE_INLINE void run(Group& group) {
    x.factor_model(group);
    Real model_status = diagnose_model(), status;
    Real log_sd = x.in.noise_log_sd + x.log_det - team_log_product(n, x.scale) -
                  team_log_product(x.k, [&](int i) INLINED { return select(x.weight(i) > 0, x.weight(i), 1); });
    Real count = sum(0, x.k, [&](int i) INLINED { return keep(x.weight(i) > 0, Real(1)); });
    Matrix<Real> log_evidence = result.block(0, 1), code = result.block(1, 1);
    Mask model_rejected;
    for (Count step = 0;;) {
      group.load_integers<int>(kStatus, code);
      group.wait();
      Mask rejected = code(0) < 0;
      if (step == 0) model_rejected = code(0) == Real(kRetryModel);
      Real value = log_density(x.estimate(), log_sd, count);
      status = select(model_status != 0, model_status, diagnose_data(value));
      fill(x.theta, [&](int i, int) INLINED { return or_nan(status, x.theta(i)); });
      log_evidence(0) = select(status == 0, value, not_a_number());
      code(0) = status;
      group.only_where(rejected);
      group.store(kMean, x.theta);
      group.store(kLogEvidence, log_evidence);
      group.store_integers(kStatus, code);
      if (!x.in.shape.shared || !group.go_to_step(++step)) break;
      x.in.load_next_data(group);
    }
    if (!x.in.shape.has(kPosteriorFactor) && !x.in.shape.has(kCov)) return;
    // A covariance that others share does not depend on how one problem's data fared.
    group.go_to_model();
    if (x.in.shape.shared) group.only_where(model_rejected);
    store_covariance(group, x.in.shape.shared ? model_status : status);
  }

 private:
  JMMSE_INLINE static Scalar or_nan(Real status, Scalar value) {
    return select(status == 0, value, Scalar(Real(not_a_number())));
  }

  // Keeps the first fault that is found.
  JMMSE_INLINE static void require(Real& status, Mask holds, Status otherwise) {
    status = select((status == 0) & !holds, Real(otherwise), status);
  }

  JMMSE_INLINE Real diagnose_model() {
    Mask stable = x.survives_rounding();
    Real status = kOk;
    require(status, x.prior.valid, kInvalidPrior);
    require(status, x.in.noise_definite & team_all(m, [&](int i) INLINED { return x.in.variance(i) >= 0; }),
            kInvalidNoise);
    require(status, is_all_finite(x.in.H), kInvalidH);
    require(status, x.determined, kUndetermined);
    require(status, is_all_finite(x.spread), kOverflow);
    require(status, stable, kIllConditioned);
    return status;
  }

  JMMSE_INLINE Real diagnose_data(Real log_evidence) {
    Real status = kOk;
    require(status, is_all_finite(x.in.mean), kInvalidPrior);
    require(status, is_all_finite(x.in.y), kInvalidY);
    require(status, is_all_finite(x.theta) & is_finite(log_evidence), kOverflow);
    require(status, x.consistent, kContradictory);
    return status;
  }

  // The Cholesky factor of root rootᴴ comes from making the rows of root orthogonal, in order.
  JMMSE_INLINE void store_covariance(Group& group, Real status) {
    Matrix<Scalar> Y = x.root, F = x.G;
    x.prior.work.run(Y, {Y.data, n, 0, 0}, F, x.spread, false);
    fill(F, [&](int i, int j) INLINED {
      return or_nan(status, j < i ? F(i, j) : j == i ? Scalar(x.spread(i)) : Scalar(0));
    });
    group.store(kPosteriorFactor, F);
    multiply_out(F, true, Y);
    group.store(kCov, Y);
  }

  const int n, m;
  Exchange x;
  Matrix<Real> result;
};
