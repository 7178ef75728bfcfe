// The algorithm on a CPU. CMakeLists.txt sets the number type, JMMSE_LANES and JMMSE_KERNELS.
#include "kernels.h"

#include <string.h>

#include <utility>

#ifndef JMMSE_UNROLLED_SIZES
#define JMMSE_UNROLLED_SIZES 0
#endif

namespace jmmse {
// Nothing here may be visible to the linker, which could pick a copy with the wrong instructions.
namespace {

// The sums of a tile must fit in the vector registers, of which AVX-512 and Arm have 32.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kTile = JMMSE_COMPLEX ? 2 : 4;
#else
constexpr int kTile = JMMSE_COMPLEX ? 2 : 3;
#endif
constexpr int kRowTile = kTile, kStrip = 4, kPanel = 1, kTeam = 1;
constexpr bool kInRegisters = false;  // whether take_private hands out registers, as on a GPU

template <class F>
JMMSE_INLINE void loop(int begin, int end, F body) {
  for (int i = begin; i < end; ++i) body(i);
}

template <class F>
JMMSE_INLINE void each(int begin, int end, F body) {
  loop(begin, end, body);
}

template <class F>
JMMSE_INLINE void each_pair(int rows, int cols, F body) {
  for (int i = 0; i < rows; ++i) {
    for (int j = 0; j < cols; ++j) body(i, j);
  }
}

template <class F>
JMMSE_INLINE void each_lower_pair(int rows, F body) {
  for (int i = 0; i < rows; ++i) {
    for (int j = 0; j <= i; ++j) body(i, j);
  }
}

template <class T>
JMMSE_INLINE T over_team(T part) {
  return part;
}

template <class T>
JMMSE_INLINE T throughout_team(T holds) {
  return holds;
}

// clang-format off
#include "lanes.h"
#include "../algorithm/matrix.h"
#include "transpose.h"
#include "group.h"
#include "../algorithm/paths.h"
#include "../algorithm/few_rows.h"
#include "../algorithm/exact_rows.h"
#include "routines.h"
#include "row_products.h"
// clang-format on

template <class Method>
Count measure(const Shape& shape, bool in_registers = false) {
  Arena arena(nullptr, nullptr, in_registers, shape.team);
  Method method(shape, arena);
  return arena.used() * sizeof(Real);
}

// The careful paths run in double precision only.
constexpr bool kHasCareful = JMMSE_BITS == 64;

Count workspace(const Shape& shape, Path path, bool on_gpu) {
  if constexpr (kHasCareful) {
    if (path == kCarefulPath) return measure<Careful>(shape);
    if (path == kCarefulReversePath) return measure<CarefulReverse>(shape);
  }
  if (shape.is_row_product()) return measure<RowProduct>(shape);
  if (path == kRoutinePath && shape.has(kInformation)) return measure<InverseRoot>(shape);
  if (path == kRoutinePath) return shape.has(kSignal) ? measure<Products>(shape) : measure<Times>(shape);
  if (path == kFewRowsPath || path == kWideFewRowsPath) return measure<FewRows>(shape);
  if (shape.is_reverse()) return measure<FastReverse>(shape);
  return on_gpu ? measure<Fast>(shape, shape.team == 1 && path == kFastPath) : measure<ExactRows>(shape);
}

// N is n where that is known in advance, or else 0.
template <class Method, int N = 0>
__attribute__((noinline)) auto run_method(Shape shape, Group& group, void* memory) {
  if (N) shape.n = N;
  Arena arena(static_cast<Real*>(memory));
  return Method(shape, arena).run(group);
}

// Small problems are mostly loop overhead, so the commonest type has a copy for each small n.
template <int N = JMMSE_UNROLLED_SIZES>
bool run_fast(const Shape& shape, Group& group, void* memory) {
  if constexpr (N > 0) {
    if (shape.n != N) return run_fast<N - 1>(shape, group, memory);
  }
  return run_method<Fast, N>(shape, group, memory);
}

bool run(const Job& job, Path path, const Count* items, int count, void* memory, bool follows_another) {
  if (job.shape.is_row_product()) {
    Arena arena(static_cast<Real*>(memory));
    RowProduct product(job.shape, arena);
    for (int i = 0; !JMMSE_COMPLEX && i < count; ++i) product.run(job, items[i]);
    return false;
  }
  Group group(job, items, count, is_retry(path), follows_another);
  if constexpr (kHasCareful) {
    if (path == kCarefulPath) return run_method<Careful>(job.shape, group, memory), false;
    if (path == kCarefulReversePath) return run_method<CarefulReverse>(job.shape, group, memory), false;
  }
  if (path == kRoutinePath && job.shape.has(kInformation)) return run_method<InverseRoot>(job.shape, group, memory);
  if (path == kRoutinePath && job.shape.has(kSignal)) return run_method<Products>(job.shape, group, memory);
  if (path == kRoutinePath) return run_method<Times>(job.shape, group, memory);
  if (path == kFewRowsPath || path == kWideFewRowsPath) return run_method<FewRows>(job.shape, group, memory);
  if (job.shape.is_reverse()) return run_method<FastReverse>(job.shape, group, memory);
  bool leaves_pending = run_fast(job.shape, group, memory);
  if (!leaves_pending || !ExactRows::suits(job.shape, job.repeats)) return leaves_pending;
  Group pending(job, items, count, true, false);
  return run_method<ExactRows>(job.shape, pending, memory);
}

}  // namespace

extern const Kernels JMMSE_KERNELS = {kLanes, workspace, run};

}  // namespace jmmse
