// What the kernels.cc of the solve, and that of series, give the driver. Each is compiled once for each number type and
// instruction set.
#pragma once

#include "../job.h"

namespace jmmse {

struct Kernels {
  int lanes;
  // The bytes that a path needs for one group of lanes, here or as a GPU lays them out.
  Count (*workspace)(const Shape& shape, Path path, bool on_gpu);
  // Solves up to `lanes` items, and returns whether it may leave any pending. With `follows_another`, the workspace
  // is as the last call for this job and this path left it.
  bool (*run)(const Job& job, Path path, const Count* items, int count, void* workspace, bool follows_another);
};

// One lane, vectors of up to 256 bits, or the widest that this processor has.
enum Width { kOneLane, kNarrow, kWidest };

// The kernels for a path. One lane of a series has double precision, whatever the path.
const Kernels& kernels_for(const Shape& shape, Path path, Width width);

// Whether the vectors are in use. Tests can turn them off.
bool has_vectors();

}  // namespace jmmse
