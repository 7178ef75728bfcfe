// The fast paths' cheap bound on what rounding the inputs does. bound.py derives it.
#pragma once

class RoundingBound {
 public:
  JMMSE_INLINE RoundingBound(const Whitened& model, Arena& arena) : offset_weight_(arena.take_private<Real>(model.n)) {}

  // Sets the amplification that the prior's spread gives, which bounds the posterior's unless a coordinate is flat.
  JMMSE_INLINE void prepare(const Whitened& model) {
    int n = model.n;
    noise_inflation_ = model.noise_inflation();
    Real unit = square_root(noise_inflation_) * (2 * rounding(model));
    each(0, n, [&](int j) INLINED { offset_weight_(j) = square_root(model.column_square(j)) * unit; });
    strength = team_sum(n, [&](int j) INLINED { return model.column_square(j) * model.prior_var(j); });
    amplification = amplification_from(model, square_root(strength * Float(n)), inflation_by_data());
  }

  // A bound on the square of how much the data magnify a change in the prior.
  JMMSE_INLINE Real inflation_by_data() const { return 1 + 4 * noise_inflation_ * strength; }

  JMMSE_INLINE Real amplification_from(const Whitened& model, Real through_H, Real prior_inflation) const {
    Form form = model.in.shape.prior_form;
    Real through_prior = form == kDiagonal     ? Real(0)
                         : form == kTriangular ? 2 * square_root(prior_inflation)
                                               : prior_inflation;
    return (through_H * square_root(noise_inflation_) + through_prior + noise_inflation_) * rounding(model);
  }

  // For a further step that may magnify the square of an error by this much.
  JMMSE_INLINE void magnify(Real factor) {
    each(0, offset_weight_.rows, [&](int j) INLINED { offset_weight_(j) = offset_weight_(j) * square_root(factor); });
    amplification = amplification * factor;
  }

  // Whether rounding cannot move this mean too far.
  JMMSE_INLINE Mask holds(const Whitened& model, Matrix<Scalar> mean, Real chi2) const {
    Real offset = team_sum(
        model.n, [&](int j) INLINED { return offset_weight_(j) * (magnitude(mean(j)) + magnitude(model.in.mean(j))); });
    return offset + amplification * square_root(chi2) <= 2 * kMaxMeanShift;
  }

  Real strength;       // the whitened data's variance under the prior, were its coordinates independent
  Real amplification;  // with the roundoff and the margin in it

 private:
  JMMSE_INLINE static Float rounding(const Whitened& model) {
    return model.in.given.roundoff * (model.in.given.headroom() == 1 ? kFastMargin : 1);
  }

  Matrix<Real> offset_weight_;  // how many standard deviations a unit of each coordinate may shift the mean
  Real noise_inflation_;
};
