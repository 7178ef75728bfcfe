// The recursion on a CPU. CMakeLists.txt sets JMMSE_BITS, JMMSE_LANES, JMMSE_UNROLLED_SIZES and JMMSE_KERNELS.
#include "../../cpu/kernels.h"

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

constexpr int kFixedSize = 0, kUnrolledSizes = JMMSE_UNROLLED_SIZES;

// The shape is known only at run time, but for the n of a pass's own copy.
struct Shaped {
  const Shape& s_;

  JMMSE_INLINE const Shape& shape() const { return s_; }

  template <int N>
  JMMSE_INLINE static Shape with_size(Shape shape) {
    if (N) shape.n = N;
    return shape;
  }
};

// clang-format off
#include "../../cpu/lanes.h"
#include "../../algorithm/thresholds.h"
#include "../thresholds.h"
#include "../blocks.h"
#include "../passes.h"
#include "../strips.h"
#include "../columns.h"
#include "../sparse.h"
#include "../transition.h"
#include "../rotation.h"
#include "../workspace.h"
#include "../../cpu/transpose.h"
#include "group.h"
#include "../recursion.h"
// clang-format on

// The memory holds the workspace, the checkpoints, and on a CPU the members of the group.
Count recursion_bytes(const Shape& shape) {
  return (Recursion::workspace_size(shape) + Checkpoints::size(shape, shape.steps)) * sizeof(Real);
}

Count workspace(const Shape& shape, Path, bool on_gpu) {
  return recursion_bytes(shape) + (on_gpu ? 0 : shape.bundle * sizeof(Group::Member));
}

bool run(const Job& job, Path path, const Count* items, int count, void* memory, bool) {
  auto members = reinterpret_cast<Group::Member*>(static_cast<char*>(memory) + recursion_bytes(job.shape));
  Group group(job, items, count, is_retry(path), members);
  Real* reals = static_cast<Real*>(memory);
  Checkpoints checkpoints(job.shape, reals + Recursion::workspace_size(job.shape), 1);
  Recursion(job.shape, job.shape.steps, reals, checkpoints, group).run();
  return true;
}

}  // namespace
}  // namespace jmmse::series

namespace jmmse {
extern const Kernels JMMSE_KERNELS = {series::kLanes, series::workspace, series::run};
}
