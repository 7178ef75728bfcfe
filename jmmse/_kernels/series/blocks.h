// The recursion takes a block of steps at a time. Going backwards it keeps only the state before each block, and
// computes the block again.
#pragma once

JMMSE_INLINE int count_blocks(const Shape& s, int steps) { return (steps + s.block - 1) / s.block; }

// The numbers in one step of an array.
JMMSE_INLINE int entries_of(const Shape& s, Slot slot) {
  switch (slot) {
    case kPriorMean:
    case kPriorMeanBar:
    case kFlat:
    case kDrift:
    case kDriftBar:
    case kMean:
    case kVar:
    case kLogScale:
    case kAdded:
    case kMeanBar:
    case kVarBar:
      return s.n;
    case kY:
    case kYBar:
    case kMask:
    case kInnovationVar:
    case kReadingMean:
    case kReadingVar:
    case kReadingMeanBar:
    case kReadingVarBar:
      return s.m;
    case kTransition:
    case kTransitionBar:
    case kPriorBar:
    case kSlackBar:
    case kPosteriorFactor:
    case kCov:
    case kCovBar:
      return s.n * s.n;
    case kH:
    case kHBar:
      return s.m * s.n;
    case kNoise:
    case kNoiseBar:
      return s.has_dense_noise() ? s.m * s.m : s.m;
    case kReadingCov:
    case kReadingCovBar:
      return s.m * s.m;
    case kPrior:
      return s.n * s.prior_cols;
    case kProcess:
      return s.n * s.process_cols;
    case kProcessBar:
      return s.n * (s.process_form == kDense || s.process_form == kTriangular ? s.n : s.process_cols);
    default:
      return 1;
  }
}

// The steps [first, first + count) of a series. Its length is given apart, since a GPU's shape is a constant.
struct Block {
  int first, count, left;

  // The count of a block of one step is spelled out, so that the compiler drops the loops over steps.
  JMMSE_INLINE Block(const Shape& s, int steps, int index)
      : first(index * s.block), count(s.block == 1 ? 1 : smaller(s.block, steps - first)), left(steps - first) {}
  // Whether a transition follows its t-th step.
  JMMSE_INLINE bool goes_on(int t) const { return t + 1 < left; }
};

// Where one series has the numbers of a block, or of its one step if the array is constant. A count of one
// step is spelled out here too: a single loop that NVRTC leaves rolled keeps the whole workspace out of registers.
struct Run {
  Count skip;
  int count;

  JMMSE_INLINE Run(const Shape& s, Slot slot, Block block)
      : skip(s.varies(slot) ? Count(block.first) * entries_of(s, slot) : 0),
        count((s.varies(slot) && s.block > 1 ? block.count : 1) * entries_of(s, slot)) {}
};
