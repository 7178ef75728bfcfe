// All about a call but its batch, for the solve and for series alike. No standard header is used here or in the
// algorithms: NVRTC has none.
#pragma once

#if defined(__CUDACC__)
#define JMMSE_INLINE __device__ __forceinline__
#define INLINED
#ifdef JMMSE_SHAPE  // the sizes are constants, which a call would hide
#define JMMSE_OUTLINE JMMSE_INLINE
#else
#define JMMSE_OUTLINE __device__ __noinline__
#endif
#elif defined(JMMSE_QUICK_BUILD)  // where the time to compile matters most
#define JMMSE_INLINE inline
#define INLINED
#define JMMSE_OUTLINE
#else
#define JMMSE_INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
#define JMMSE_OUTLINE __attribute__((noinline))  // for long steps with several callers: it halves the build
#endif

namespace jmmse {

using Count = long long;

// The enumerations and the fields of Shape follow _native/layout.py, and a test compares them.

// A problem takes paths in turn. The first takes every problem. Each later one is a *retry*, which takes those that
// are still pending, in double precision.
enum Path {
  kFastPath,
  kWideFastPath,
  kCarefulPath,
  kFastReversePath,
  kWideFastReversePath,
  kCarefulReversePath,
  kSeriesPath,
  kWideSeriesPath,
  kFewRowsPath,  // from here on, on a CPU only
  kWideFewRowsPath,
  kRoutinePath,  // one step of the fast path, for plain JAX
};

JMMSE_INLINE constexpr bool is_retry(Path path) {
  return path != kFastPath && path != kFastReversePath && path != kSeriesPath && path != kFewRowsPath &&
         path != kRoutinePath;
}

enum Form : int { kDiagonal, kDense, kFactor, kTriangular };

enum Pending { kPendingModel = -2, kPendingData = -1 };

enum Status {
  kOk,
  kInvalidPrior,
  kInvalidNoise,
  kInvalidH,
  kInvalidY,
  kUndetermined,
  kContradictory,
  kOverflow,
  kIllConditioned,
  kImpreciseY,
  kImpreciseCovariance,
  kUnderflow,
  kInvalidTransition,
  kInvalidProcessNoise,
  kNotConverged,
};

// The arrays of a call. A bar marks a cotangent.
enum Slot {
  kPriorMean,
  kPrior,
  kFlat,
  kH,
  kY,
  kNoise,
  kMask,
  kMap,
  kAdded,
  kTransition,
  kProcess,
  kDrift,
  kEarlierStatus,  // if it is given, it is the status's own memory, and only the pending problems are solved
  kMean,
  kReadingMean,  // a reading's are those of Hx, given the steps before it
  kPosteriorFactor,
  kCov,
  kVar,
  kLogScale,  // of the flat columns in a series' factor
  kReadingCov,
  kReadingVar,
  kInnovationVar,
  kLogEvidence,
  kChi2,
  kDof,
  kGain,
  kMultiplier,
  kPrecision,
  kStatus,
  kStep,
  kMeanBar,
  kPosteriorFactorBar,
  kPosteriorSlackBar,
  kCovBar,
  kVarBar,
  kLogEvidenceBar,
  kChi2Bar,
  kReadingMeanBar,
  kReadingCovBar,
  kReadingVarBar,
  kPriorMeanBar,
  kPriorBar,
  kSlackBar,
  kHBar,
  kYBar,
  kNoiseBar,
  kTransitionBar,
  kProcessBar,
  kDriftBar,
  kReverseStatus,  // which problems are pending in reverse mode
  // Those of cpu/routines.h. The last six are results.
  kInformation,
  kWeights,
  kPredicted,
  kProjection,
  kBasis,
  kLengths,
  kProduct,
  kSignal,
  kExplained,
  kOffset,
  kProjected,
  kResidual,
  kSlots,
};

// All that a kernel can be specialised for. A flag is 0 or 1.
struct Shape {
  int stored_single;  // whether the arrays hold single precision
  int given_single;   // whether the caller's numbers did, which decides their rounding and their range
  int is_complex;
  int n, m;
  int shared;  // whether a model serves several problems
  Form prior_form, noise_form;
  int prior_cols;

  // Of the solve.
  int prior_rows, noise_rows;
  int mapped_cols;    // with kMap the prior's factor is [map prior, added], and this many are the first part
  int only_evidence;  // as in problem.py
  int row_by_row;     // whether the plan has a CPU start on kFewRowsPath
  int team;           // threads that work on one problem

  // Of a product in cpu/row_products.h, whose result is prior_cols x m.
  int inner, left_transposed, right_transposed;

  // Of a series. Its prior and a process noise that is not diagonal come as factors, whatever their form was.
  int steps, smooth;
  Form process_form;
  int process_cols;
  int block;   // steps that the recursion takes at a time
  int bundle;  // the most series that share one lane's covariances

  Count varying;  // a bit for each array that varies in time
  Count slots;    // a bit for each array that is present

  JMMSE_INLINE constexpr bool has(Slot slot) const { return slots >> slot & 1; }
  JMMSE_INLINE constexpr bool varies(Slot slot) const { return varying >> slot & 1; }
  JMMSE_INLINE constexpr bool is_series() const { return has(kTransition); }
  JMMSE_INLINE constexpr bool is_routine() const { return has(kProjection) || has(kInformation); }
  JMMSE_INLINE constexpr bool is_row_product() const { return inner > 0; }
  JMMSE_INLINE constexpr bool is_reverse() const { return has(kReverseStatus); }
  JMMSE_INLINE constexpr bool has_factor_prior() const { return prior_form == kFactor || prior_form == kTriangular; }
  JMMSE_INLINE constexpr bool has_dense_noise() const { return noise_form == kDense; }
  JMMSE_INLINE constexpr bool has_factored_process() const { return process_form != kDiagonal; }
  JMMSE_INLINE constexpr bool goes_back() const { return smooth || is_reverse(); }
  // Where each problem's progress through the paths is kept.
  JMMSE_INLINE constexpr Slot progress() const { return is_reverse() ? kReverseStatus : kStatus; }
};

}  // namespace jmmse
