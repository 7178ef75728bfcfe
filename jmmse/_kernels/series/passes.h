// Which passes a call needs, from the arrays that it has.
#pragma once

// In reverse mode, what the loss reads. A predicted reading counts as a filtered state.
JMMSE_INLINE constexpr bool reads_evidence(const Shape& s) { return s.has(kLogEvidenceBar) || s.has(kChi2Bar); }
JMMSE_INLINE constexpr bool reads_readings(const Shape& s) {
  return s.has(kReadingMeanBar) || s.has(kReadingVarBar) || s.has(kReadingCovBar);
}
JMMSE_INLINE constexpr bool reads_means(const Shape& s) { return s.has(kMeanBar) || s.has(kReadingMeanBar); }
JMMSE_INLINE constexpr bool reads_covariances(const Shape& s) {
  return s.has(kCovBar) || s.has(kVarBar) || s.has(kReadingCovBar) || s.has(kReadingVarBar);
}
JMMSE_INLINE constexpr bool reads_states(const Shape& s) { return reads_means(s) || reads_covariances(s); }
JMMSE_INLINE constexpr bool reads_smoothed_means(const Shape& s) { return s.smooth && reads_means(s); }
JMMSE_INLINE constexpr bool reads_filtered_means(const Shape& s) { return !s.smooth && reads_means(s); }
JMMSE_INLINE constexpr bool reads_smoothed_states(const Shape& s) { return s.smooth && reads_states(s); }
// A filtered mean has no shorter way back than through the covariances.
JMMSE_INLINE constexpr bool pulls_back_covariances(const Shape& s) {
  return reads_covariances(s) || reads_filtered_means(s);
}

// Whether it moves H, the transition or the prior's columns, whose gradients hold the states. The careful path takes
// the gradient in the prior's covariance from that in its columns.
JMMSE_INLINE constexpr bool moves_matrices(const Shape& s) {
  return s.has(kHBar) || s.has(kTransitionBar) || s.has(kPriorBar) || (kCareful && s.has(kSlackBar));
}

JMMSE_INLINE constexpr bool predicts_readings(const Shape& s) {
  return s.has(kReadingMean) || s.has(kReadingVar) || s.has(kReadingCov) || reads_readings(s);
}

JMMSE_INLINE constexpr bool puts_covariances(const Shape& s) {
  return s.has(kPosteriorFactor) || s.has(kLogScale) || s.has(kCov);
}

// A gradient through the covariances is all residue in single precision where exact rows have nearly removed them.
JMMSE_INLINE constexpr bool takes_exact_rows(const Shape& s) { return kCareful || !pulls_back_covariances(s); }

// Whether a variance that exact rows remove must come out as 0. No other result minds its residue.
JMMSE_INLINE constexpr bool keeps_exact_zeros(const Shape& s) { return kCareful || puts_covariances(s) || s.has(kVar); }

// Whether the pass backwards needs the links from one step's z to the next.
JMMSE_INLINE constexpr bool is_linked(const Shape& s) {
  return s.is_reverse() ? moves_matrices(s) || reads_smoothed_states(s) : s.smooth;
}

JMMSE_INLINE constexpr bool has_dense_covariance(const Shape& s) {
  return s.prior_form == kDense || s.process_form == kDense;
}

JMMSE_INLINE constexpr bool noise_varies(const Shape& s) { return s.varies(kNoise) || s.varies(kMask); }
JMMSE_INLINE constexpr bool rows_vary(const Shape& s) { return noise_varies(s) || s.varies(kH); }

// The cotangent of a dense noise is found for the decorrelated rows. Taking it back to the caller's costs m³, so that
// waits for the sum over all steps if they decorrelate alike.
JMMSE_INLINE constexpr bool sums_decorrelated_noise(const Shape& s) {
  return s.has_dense_noise() && !noise_varies(s) && !s.varies(kNoiseBar);
}
