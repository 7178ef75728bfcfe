// What kernels.cc gives the driver. It is compiled once for each precision and instruction set.
#pragma once

#include "../job.h"

namespace jmmse::series {

struct Kernels {
  int lanes;
  // The bytes that one group of lanes needs, aligned to 64.
  Count (*workspace)(const Shape& shape);
  // Runs up to `lanes` items. A `retry` stores only the series that are pending.
  void (*run)(const Job& job, const Count* items, int count, bool retry, void* workspace);
};

}  // namespace jmmse::series
