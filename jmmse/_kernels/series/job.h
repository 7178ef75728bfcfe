// One call of the Kalman filter or the smoother. As in ../job.h, no standard header is used here or beside this file.
#pragma once

#include "../job.h"

namespace jmmse::series {

// The arrays of a call, as native.py lists them. A bar marks a cotangent.
enum Slot {
  kPriorMean,
  kPrior,
  kFlat,
  kH,
  kY,
  kNoise,
  kMask,
  kTransition,
  kProcess,
  kDrift,
  kLogEvidenceBar,
  kChi2Bar,
  kMean,
  kFactor,
  kCov,
  kVar,
  kInnovationVar,
  kLogEvidence,
  kChi2,
  kDof,
  kStatus,
  kStep,
  kPriorMeanBar,
  kPriorBar,
  kHBar,
  kYBar,
  kNoiseBar,
  kTransitionBar,
  kProcessBar,
  kDriftBar,
  kSlots,
};

// What the fast path leaves in place of a status, for the careful path.
constexpr int kPending = -1;

// The recursion takes this many steps at a time. Going backwards it keeps only the state before each such block, and
// computes the block again.
constexpr int kBlock = 16;

// All that a kernel can be specialised for. The options are those of problem.py.
struct Shape {
  int n, m, steps;
  int prior_cols, process_cols;
  int bundle;  // the most series that share one lane's covariances
  bool stored_single, given_single, smooth, dense_noise, factored_process, dense_prior, dense_process;
  bool shared;           // whether a model serves several series
  Count slots, varying;  // a bit for each array that is present, and for each that varies in time

  JMMSE_INLINE constexpr bool has(Slot slot) const { return slots >> slot & 1; }
  JMMSE_INLINE constexpr bool varies(Slot slot) const { return varying >> slot & 1; }
  JMMSE_INLINE constexpr int blocks() const { return (steps + kBlock - 1) / kBlock; }
  JMMSE_INLINE constexpr bool is_reverse() const { return has(kLogEvidenceBar) || has(kChi2Bar); }
  JMMSE_INLINE constexpr bool is_smoothing() const { return smooth && !is_reverse(); }
  JMMSE_INLINE constexpr bool goes_back() const { return smooth || is_reverse(); }
  // Whether the pass backwards needs the smoothed states.
  JMMSE_INLINE constexpr bool is_linked() const { return is_smoothing() || has(kHBar) || has(kTransitionBar); }
};

constexpr int kMaxAxes = 16;

struct Array {
  char* data;
  Count bytes;
  int entries;             // of one step
  Count stride[kMaxAxes];  // in bytes; 0 along an axis that shares the array
};

// Series are numbered model by model. A lane takes an *item*: one model, and as its *bundle* every slices-th series
// of that model.
struct Job {
  Shape shape;
  int axes;
  Count size[kMaxAxes];  // innermost first
  Count models, repeats, slices;
  Array arrays[kSlots];

  JMMSE_INLINE Count items() const { return models * slices; }

  // A member of an item's bundle, or -1 if it has no such member.
  JMMSE_INLINE Count series(Count item, int member) const {
    Count repeat = item % slices + member * slices;
    return repeat < repeats ? item / slices * repeats + repeat : -1;
  }

  JMMSE_INLINE char* address(Slot slot, Count series) const {
    char* at = arrays[slot].data;
    for (int axis = 0; axis < axes - 1; ++axis) {
      at += series % size[axis] * arrays[slot].stride[axis];
      series /= size[axis];
    }
    return at + series * arrays[slot].stride[axes - 1];
  }

  JMMSE_INLINE bool is_pending(Count series) const {
    return series >= 0 && *reinterpret_cast<const int*>(address(kStatus, series)) == kPending;
  }
};

}  // namespace jmmse::series
