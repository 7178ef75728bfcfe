// The recursion on a CPU. CMakeLists.txt sets JMMSE_BITS, JMMSE_LANES, JMMSE_UNROLLED_SIZES and JMMSE_KERNELS.
#include "kernels.h"

#include <string.h>

#include <utility>

#define JMMSE_COMPLEX 0
#ifdef __AVX512F__
#define JMMSE_STRIP 8
#elif defined(__AVX2__)
#define JMMSE_STRIP 4
#else
#define JMMSE_STRIP 2
#endif

namespace jmmse::series {
// Nothing here may be visible to the linker, which could pick a copy with the wrong instructions.
namespace {

constexpr int kUnrolledSizes = JMMSE_UNROLLED_SIZES;

// clang-format off
#include "../../cpu/lanes.h"
#include "../../algorithm/thresholds.h"
#include "../thresholds.h"
#include "../strips.h"
#include "../columns.h"
#include "../rotation.h"
#include "../workspace.h"
#include "../../cpu/transpose.h"
#include "group.h"
#include "../recursion.h"
// clang-format on

Count recursion_bytes(const Shape& shape) { return (Recursion::workspace_size(shape) * sizeof(Real) + 63) / 64 * 64; }

Count workspace(const Shape& shape) { return recursion_bytes(shape) + shape.bundle * sizeof(Group::Member); }

void run(const Job& job, const Count* items, int count, bool retry, void* memory) {
  auto members = reinterpret_cast<Group::Member*>(static_cast<char*>(memory) + recursion_bytes(job.shape));
  Group group(job, items, count, retry, members);
  Recursion(job.shape, static_cast<Real*>(memory), group).run();
}

}  // namespace

extern const Kernels JMMSE_KERNELS = {kLanes, workspace, run};

}  // namespace jmmse::series
