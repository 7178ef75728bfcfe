// The number types of a CPU kernel, with JMMSE_LANES problems side by side. Include it in the kernel's own namespace.
#pragma once

constexpr int kLanes = JMMSE_LANES;
constexpr unsigned kAllLanes = (1u << kLanes) - 1;

template <int Count, class F>
JMMSE_INLINE void unrolled(F body) {
#pragma GCC unroll 16
  for (int i = 0; i < Count; ++i) body(i);
}

// clang-format off
#include "../algorithm/precision.h"
#if JMMSE_LANES == 1
#include "../algorithm/one_lane.h"
JMMSE_INLINE bool any(Mask where) { return where; }
JMMSE_INLINE bool in_lane(Mask where, int) { return where; }
#else
#include "vector_lanes.h"
#endif
#include "../algorithm/scalar.h"
#include "../algorithm/memory.h"
// clang-format on
