// The store stage of the fast paths, and the loop over the four stages. See stages.py.
#pragma once

class Store {
 public:
  JMMSE_INLINE Store(const Whitened& model, Arena& arena)
      : number_(arena.take<Real>(1)),
        variances_(arena.take<Real>(model.in.shape.has(kVar) ? model.n : 0)),
        shape_(model.in.shape) {}

  JMMSE_INLINE void status(Group& group, Mask trusted, Real of_data) {
    set(number_, select(trusted, of_data, Real(kPendingModel)));
    group.store_as<int>(shape_.progress(), number_);
  }

  // `log_sd` is half the log determinant of the whitened data's covariance.
  JMMSE_INLINE void fit(Group& group, const Whitened& model, Matrix<Scalar> mean, Real chi2, Real log_sd) {
    group.store(kMean, mean);
    if (shape_.has(kLogEvidence)) {
      number(group, kLogEvidence, log_density(chi2, model.noise_log_sd + log_sd, model.dof));
    }
    if (shape_.has(kChi2)) number(group, kChi2, chi2);
    if (shape_.has(kDof)) number(group, kDof, select(chi2 == chi2, model.dof, chi2));
  }

  JMMSE_INLINE bool wants_covariance() const {
    return shape_.has(kPosteriorFactor) || shape_.has(kCov) || shape_.has(kVar);
  }

  // From the posterior's factor F.
  JMMSE_INLINE void covariance(Group& group, const Whitened& model, Matrix<Scalar> F) {
    Matrix<Scalar> square = model.spare_square();
    if (shape_.has(kPosteriorFactor)) {
      if (kInRegisters) fill(square, F);  // which cannot be stored from
      group.store(kPosteriorFactor, kInRegisters ? square : F);
    }
    if (shape_.has(kCov)) {
      multiply_out(F, true, square);
      group.store(kCov, square);
    }
    if (shape_.has(kVar)) {
      each(0, F.rows, [&](int j) INLINED { variances_(j) = row_square(F.columns(0, j + 1), j); });
      group.store(kVar, variances_);
    }
  }

 private:
  JMMSE_INLINE void number(Group& group, Slot slot, Real value) {
    set(number_, value);
    group.store(slot, number_);
  }

  Matrix<Real> number_, variances_;
  const Shape shape_;
};

// Factors each lane's model, which is loaded, and applies it to all its data. Returns whether that leaves any problem
// pending. Each stage returns whether its results can be trusted.
template <class Method>
JMMSE_INLINE bool run_stages(Method& method, Group& group, Mask usable) {
  bool shared = method.model.in.shape.shared;
  Mask trusted = usable & method.factor();
  if (!any(trusted)) {  // the next path will write all the rest
    Count step = 0;
    do method.store.status(group, trusted, kOk);
    while (shared && group.go_to_next_work(step));
    return true;
  }
  Mask all_settled = trusted;
  for (Count step = 0;;) {
    Mask accepted = method.apply();
    method.store_data(group);
    Real status = select(accepted, Real(kOk), Real(kPendingData));
    // A NaN in y has reached every result of its problem, and a shared model's own results stand.
    if (shared && any(!accepted)) status = select(method.model.in.has_nan_in_y(group), Real(kInvalidY), status);
    all_settled = all_settled & (status >= 0);
    method.store.status(group, trusted, status);
    if (!shared || !group.go_to_next_work(step)) break;
    method.model.load_next_data(group);
  }
  group.go_to_model();
  method.store_model(group);
  return any(!all_settled);
}
