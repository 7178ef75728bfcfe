// One call's arrays and sizes, as the drivers and the kernels see them. No standard header is
// used here or in algorithm/: NVRTC has none.
#pragma once

#if defined(__CUDACC__)
#define JMMSE_INLINE __device__ __forceinline__
#define INLINED
#define JMMSE_OUTLINE JMMSE_INLINE
#elif defined(JMMSE_QUICK_BUILD)  // for checks, where the time to compile matters most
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

// These follow problem.py and layout.py.
enum Path { kFastPath, kCarefulPath, kFastReversePath, kCarefulReversePath };

enum Form { kDiagonal, kDense, kFactor, kTriangular };

enum Status {
  kRetryModel = -2,  // the fast path leaves these two for the careful one
  kRetryData = -1,
  kOk,
  kInvalidPrior,
  kInvalidNoise,
  kInvalidH,
  kInvalidY,
  kUndetermined,
  kContradictory,
  kOverflow,
  kIllConditioned,
};

enum Slot {
  kPriorMean,
  kPrior,
  kH,
  kY,
  kNoise,
  kMask,
  kMap,
  kAdded,
  kMean,
  kPosteriorFactor,
  kCov,
  kLogEvidence,
  kStatus,
  kMeanBar,
  kFactorBar,
  kCovBar,
  kLogEvidenceBar,  // a bar marks a cotangent
  kPriorMeanBar,
  kPriorBar,
  kSlackBar,
  kHBar,
  kYBar,
  kNoiseBar,
  kRetry,  // in reverse mode, where the fast path leaves its word for the careful one
  kSlots,
};

// All that a kernel can be specialised for.
struct Shape {
  int n, m;
  int prior_rows, prior_cols, noise_rows;
  int mapped_cols;  // with kMap the prior's factor is [map prior, added], and this many are the first part
  Form prior_form, noise_form;
  unsigned slots;  // a bit for each array that is present
  bool shared;     // whether a model serves several problems
  int team;        // threads that work on one problem

  JMMSE_INLINE constexpr bool has(Slot slot) const { return slots >> slot & 1; }
  JMMSE_INLINE constexpr bool is_reverse() const { return slots >> kMeanBar; }
};

constexpr int kMaxAxes = 8;

struct Array {
  char* data;
  Count bytes;
  Count stride[kMaxAxes];  // in bytes; 0 along an axis that shares the array
};

// Problems are numbered model by model. A lane takes an *item*: one model, and every slices-th
// problem of it. So a model is factored once for many problems, yet few models fill many lanes.
struct Job {
  Shape shape;
  int axes;
  Count size[kMaxAxes];  // innermost first
  Count models, repeats, slices;
  Array arrays[kSlots];

  JMMSE_INLINE Count items() const { return models * slices; }
  JMMSE_INLINE Count steps() const { return slices == repeats ? 1 : (repeats + slices - 1) / slices; }

  // The item's problem at a step, or -1 if it has run out.
  JMMSE_INLINE Count problem(Count item, Count step) const {
    if (slices == repeats) return item;
    Count repeat = item % slices + step * slices;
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

  JMMSE_INLINE bool needs_care(Count item) const {
    for (Count step = 0; step < steps(); ++step) {
      Count number = problem(item, step);
      if (number >= 0 && *reinterpret_cast<const int*>(address(shape.is_reverse() ? kRetry : kStatus, number)) < 0)
        return true;
    }
    return false;
  }
};

}  // namespace jmmse
