// One call's arrays and its batch, as the drivers and the kernels see them.
#pragma once

#include "shape.h"

namespace jmmse {

// A GPU's kernel takes 4 KB of parameters at most, so its Job ends before the arrays of the CPU's routines.
#ifdef JMMSE_ON_GPU
constexpr int kJobArrays = kInformation;
#else
constexpr int kJobArrays = kSlots;
#endif

constexpr int kMaxAxes = 8;

struct Array {
  char* data;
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
  // On a GPU, the workspace in global memory, and the bytes of it for each problem.
  char* scratch;
  Count team_bytes;
  Array arrays[kJobArrays];
#ifndef JMMSE_ON_GPU
  Count bytes[kSlots];  // of each array
#endif

  JMMSE_INLINE Count items() const { return models * slices; }
  // The most problems in an item.
  JMMSE_INLINE Count bundle() const { return slices == repeats ? 1 : (repeats + slices - 1) / slices; }

  // A member of the item's bundle, or -1 if it has no such member.
  JMMSE_INLINE Count problem(Count item, Count member) const {
    if (slices == repeats) return item;
    Count slice = item % slices, repeat = (slice / abreast * bundle() + member) * abreast + slice % abreast;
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
    for (Count member = 0; member < bundle(); ++member) {
      Count number = problem(item, member);
      if (number >= 0 && progress(number) < 0) return true;
    }
    return false;
  }
};

}  // namespace jmmse
