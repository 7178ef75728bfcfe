// What kernels.cc gives the driver. It is compiled once for each number type and instruction set.
#pragma once

#include "../job.h"

namespace jmmse {

struct Kernels {
  int lanes;
  // The bytes that a path needs for one group of lanes, aligned to 64.
  Count (*workspace)(const Shape& shape, Path path, bool in_registers);
  // Solves up to `lanes` items, and returns whether it leaves any pending. With `follows_another`, the workspace
  // is as the last call for this job and this path left it.
  bool (*run)(const Job& job, Path path, const Count* items, int count, void* workspace, bool follows_another);
};

// The kernels for a number type, with one lane or with the widest vectors of this processor.
const Kernels& kernels_for(int bits, bool complex, bool vector);

}  // namespace jmmse
