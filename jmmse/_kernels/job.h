// One call's arrays and sizes, as the drivers and the kernels see them. No standard header is
// used here or in algorithm/: NVRTC has none.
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

// The enumerations follow problem.py and layout.py, and a test compares them.

// Each direction has three paths. The first takes every problem, and each later one those that are still pending.
// The later ones compute in double precision.
// On a CPU, problems with few rows have two more in place of the first.
enum Path {
  kFastPath,
  kWideFastPath,
  kCarefulPath,
  kFastReversePath,
  kWideFastReversePath,
  kCarefulReversePath,
  kFewRowsPath,
  kWideFewRowsPath,
  kRoutinePath,  // one step of the fast path, for plain JAX
};

JMMSE_INLINE constexpr bool is_retry(Path path) {
  return path != kFastPath && path != kFastReversePath && path != kFewRowsPath && path != kRoutinePath;
}

enum Form { kDiagonal, kDense, kFactor, kTriangular };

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
  kH,
  kY,
  kNoise,
  kMask,
  kMap,
  kAdded,
  kEarlierStatus,  // if it is given, only the problems that it leaves pending are solved
  kMean,
  kPosteriorFactor,
  kCov,
  kVar,
  kLogEvidence,
  kChi2,
  kDof,
  kGain,
  kMultiplier,
  kPrecision,
  kStatus,
  kMeanBar,
  kPosteriorFactorBar,
  kPosteriorSlackBar,
  kCovBar,
  kVarBar,
  kLogEvidenceBar,
  kChi2Bar,
  kPriorMeanBar,
  kPriorBar,
  kSlackBar,
  kHBar,
  kYBar,
  kNoiseBar,
  kReverseStatus,  // which problems are pending in reverse mode, where the status is an input
  // Those of routines.h. The last six are results.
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

// All that a kernel can be specialised for.
struct Shape {
  int n, m;
  int prior_rows, prior_cols, noise_rows;
  int mapped_cols;  // with kMap the prior's factor is [map prior, added], and this many are the first part
  Form prior_form, noise_form;
  bool shared;         // whether a model serves several problems
  bool stored_single;  // whether the arrays hold single precision
  bool given_single;   // whether the caller's numbers did, which decides their rounding and their range
  bool only_evidence;  // as in problem.py
  Count slots;         // a bit for each array that is present
  int team;            // threads that work on one problem

  JMMSE_INLINE constexpr bool has(Slot slot) const { return slots >> slot & 1; }
  JMMSE_INLINE constexpr bool is_reverse() const { return has(kReverseStatus); }
  JMMSE_INLINE constexpr bool is_routine() const { return has(kProjection) || has(kInformation); }
  JMMSE_INLINE constexpr bool has_factor_prior() const { return prior_form == kFactor || prior_form == kTriangular; }
  // Where each problem's progress through the paths is kept.
  JMMSE_INLINE constexpr Slot progress() const { return is_reverse() ? kReverseStatus : kStatus; }
};

constexpr int kMaxAxes = 8;

struct Array {
  char* data;
  Count bytes;
  Count stride[kMaxAxes];  // in bytes; 0 along an axis that shares the array
};

// Problems are numbered model by model. A lane takes an *item*: one model, and one of the `slices` of its problems.
// So a model is factored once for many problems, yet few models fill many lanes. Each `abreast` slices take turns
// within a run of neighbouring problems. With 7 repeats in 4 slices, 2 abreast, the first model's items take the
// problems {0, 2}, {1, 3}, {4, 6} and {5}.
struct Job {
  Shape shape;
  int axes;
  Count size[kMaxAxes];  // innermost first
  Count models, repeats, slices, abreast;
  Array arrays[kSlots];
  // On a GPU, the workspace of a later path, and the Reals of it for each problem.
  char* scratch;
  Count team_memory;

  JMMSE_INLINE Count items() const { return models * slices; }
  JMMSE_INLINE Count steps() const { return slices == repeats ? 1 : (repeats + slices - 1) / slices; }

  // The item's problem at a step, or -1 if it has run out.
  JMMSE_INLINE Count problem(Count item, Count step) const {
    if (slices == repeats) return item;
    Count slice = item % slices, repeat = (slice / abreast * steps() + step) * abreast + slice % abreast;
    return repeat < repeats ? item / slices * repeats + repeat : -1;
  }

  JMMSE_INLINE char* address(Slot slot, Count problem) const {
    char* at = arrays[slot].data;
#ifdef __CUDACC__
#pragma unroll 1  // a GPU spells out each division
#endif
    for (int axis = 0; axis < axes - 1; ++axis) {
      at += problem % size[axis] * arrays[slot].stride[axis];
      problem /= size[axis];
    }
    return at + problem * arrays[slot].stride[axes - 1];
  }

  JMMSE_INLINE bool is_same_for_all(Slot slot) const {
    for (int axis = 0; axis < axes; ++axis) {
      if (arrays[slot].stride[axis]) return false;
    }
    return true;
  }

  JMMSE_INLINE int progress(Count problem) const {
    return *reinterpret_cast<const int*>(address(shape.progress(), problem));
  }

  JMMSE_INLINE bool is_pending(Count item) const {
    for (Count step = 0; step < steps(); ++step) {
      Count number = problem(item, step);
      if (number >= 0 && progress(number) < 0) return true;
    }
    return false;
  }
};

}  // namespace jmmse
