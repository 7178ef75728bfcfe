// The recursion on a GPU, with a thread for each series. cuda.py defines the macros.
//
// A small model has a build of its own, which works in the thread's registers and local memory and serves series of any
// length. Larger ones share a build that works in global memory, where both keep their checkpoints.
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

#ifdef JMMSE_SHAPE
constexpr int kFixedSize = (JMMSE_SHAPE).n;
#else
constexpr int kFixedSize = 0;
#endif
constexpr int kUnrolledSizes = kFixedSize;

// clang-format off
#include "../../algorithm/thresholds.h"
#include "../thresholds.h"
#include "../blocks.h"
#include "../strips.h"
#include "../columns.h"
#include "../rotation.h"
#include "../workspace.h"
#include "group.h"
#include "../recursion.h"
// clang-format on

JMMSE_INLINE void run(const Job& job, Count series) {
  Real* scratch = reinterpret_cast<Real*>(own_scratch(job));
#ifdef JMMSE_SHAPE
  Shape shape = JMMSE_SHAPE;
  shape.steps = job.shape.steps;
  Real workspace[JMMSE_WORKSPACE];
#else
  Shape shape = job.shape;
  Real* workspace = scratch + Recursion::checkpoints_size(shape);
#endif
  char* places[kJobArrays];
  Group group(job, shape, series, places);
  Recursion(shape, workspace, scratch, group).run();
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
