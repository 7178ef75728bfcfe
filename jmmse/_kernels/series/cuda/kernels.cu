// The recursion on a GPU, with a thread for each series. cuda.py defines the macros.
//
// A build is for one shape of model, and serves series of any length. Its checkpoints are in global memory. So is its
// workspace, unless JMMSE_WORKSPACE gives that a size: it is then the thread's own, in registers and local memory.
#define JMMSE_ON_GPU
#include "../../job.h"
#ifndef JMMSE_KERNEL
#include "../../cuda/warp.h"
#endif

namespace jmmse::series {
namespace {

#include "../../cuda/teams.h"

// Threads share nothing, so each may go its own way.
JMMSE_INLINE bool any(Mask where) { return where; }

constexpr Shape kShape = JMMSE_SHAPE;

// The shape is a constant, so the passes that a call does not need are dropped before they are compiled. A copy or a
// reference in each object would not do: NVRTC then takes ten times as long, and keeps no matrix in registers.
struct Shaped {
  static constexpr const Shape& s_ = kShape;

  JMMSE_INLINE Shaped(const Shape&) {}
  JMMSE_INLINE static const Shape& shape() { return kShape; }

  template <int N>
  JMMSE_INLINE static const Shape& with_size(const Shape&) {
    return kShape;
  }
};

// Up to this many states, the temporaries of a pass are the thread's own in either case.
constexpr int kMaxLocalStates = 16;
constexpr int kFixedSize = kShape.n <= kMaxLocalStates ? kShape.n : 0, kUnrolledSizes = kFixedSize;

// clang-format off
// Unrolled loops keep few states in registers. With more they would only take four times as long to compile, and NVRTC
// has no option against that.
#if JMMSE_ROLLED
#define for _Pragma("unroll 1") for
#endif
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
#include "group.h"
#include "../recursion.h"
#undef for
// clang-format on

JMMSE_INLINE void run(const Job& job, Count series) {
  int steps = job.shape.steps;
  // A warp's share of the scratch memory holds its threads' checkpoints, and then their workspaces.
  int threads = job.items() < kWarp ? job.items() : kWarp;
  Real* scratch = reinterpret_cast<Real*>(job.scratch + block_number() * threads * job.team_bytes);
#ifdef JMMSE_WORKSPACE
  Real workspace[JMMSE_WORKSPACE];
#else
  Real* workspace =
      scratch + threads * Checkpoints::size(kShape, steps) + thread_number() * Recursion::workspace_size(kShape);
#endif
  char* places[kJobArrays];
  Group group(job, kShape, series, places);
  Recursion(kShape, steps, workspace, Checkpoints(kShape, scratch + thread_number(), threads), group).run();
}

}  // namespace

JMMSE_KERNEL solve(JMMSE_PARAMETER Job job) {
  if constexpr (kRetry) {
    for_each_pending(job, [&](Count series, bool used) {
      if (used) run(job, series);
    });
  } else {
    Count threads = block_count() * kWarp;
    for (Count series = block_number() * kWarp + thread_number(); series < job.items(); series += threads)
      run(job, series);
  }
}

}  // namespace jmmse::series
