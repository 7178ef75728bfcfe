// The solve on a GPU, compiled for one path. cuda.py defines the macros.
//
// A first path is compiled for one shape, and works in registers and shared memory. The later paths are long and
// seldom run, so one build of each serves every shape, and works in global memory.
#define JMMSE_ON_GPU
#include "../job.h"
#ifndef JMMSE_KERNEL
#include "warp.h"
#endif

namespace jmmse {
namespace {

#include "teams.h"

// A first path has team_memory Reals of shared memory for each problem.
#ifdef JMMSE_SHAPE
constexpr int kN = (JMMSE_SHAPE).n;
JMMSE_INLINE Shape shape_of(const Job&) { return JMMSE_SHAPE; }
JMMSE_INLINE int team_memory(const Job&) { return JMMSE_WORKSPACE; }
#else
constexpr int kN = 0;
JMMSE_INLINE Shape shape_of(const Job& job) { return job.shape; }
JMMSE_INLINE Count team_memory(const Job& job) { return job.team_bytes / sizeof(Real); }
#endif

// A thread that works alone on the fast path unrolls its loops, to keep its matrices in registers.
constexpr bool kInRegisters = kTeam == 1 && JMMSE_PATH == kFastPath;
[[maybe_unused]] constexpr int kUnroll = kRetry ? 1 : kInRegisters ? 2 : 4;

// The smallest tile, within what registers hold, with which a team covers a triangle in one round.
constexpr int tile_for_one_round(int size = 2) {
  int count = (kN + size - 1) / size;
  return size == (JMMSE_COMPLEX ? 3 : 5) || count * (count + 1) / 2 <= kTeam ? size : tile_for_one_round(size + 1);
}

constexpr int kTile = kRetry ? 1 : kTeam > 1 ? tile_for_one_round() : JMMSE_COMPLEX ? 2 : 4;
constexpr int kRowTile = kTeam == 1 || kRetry ? 1 : 2;
constexpr int kStrip = kTeam == 1 ? 4 : 1;
constexpr int kPanel = kTeam == 1 || kRetry ? 1 : 4;

JMMSE_INLINE bool any(bool where) { return votes(where) != 0; }

template <class F>
JMMSE_INLINE void loop(int begin, int end, F body) {
  // A longer loop indexes no registers, and unrolled it would overflow the instruction cache.
  if (kInRegisters && end <= kN) {
#pragma unroll
    for (int i = begin; i < end; ++i) body(i);
  } else {
#pragma unroll kUnroll
    for (int i = begin; i < end; ++i) body(i);
  }
}

template <class F>
JMMSE_INLINE void each(int begin, int end, F body) {
  if constexpr (kInRegisters) {
    loop(begin, end, body);
    sync_warp();  // or the compiler holds shared memory in registers too, and runs out of them
  } else {
    if (kTeam > 1) sync_warp();
#pragma unroll 1
    for (int i = begin + thread_number() % kTeam; i < end; i += kTeam) body(i);
    if (kTeam > 1) sync_warp();
  }
}

template <class F>
JMMSE_INLINE void each_pair(int rows, int cols, F body) {
  if constexpr (kInRegisters)
    each(0, rows, [&](int i) { loop(0, cols, [&](int j) { body(i, j); }); });
  else
    each(0, rows * cols, [&](int e) { body(e / cols, e % cols); });
}

template <class F>
JMMSE_INLINE void each_lower_pair(int rows, F body) {
  if constexpr (kInRegisters) return each(0, rows, [&](int i) { loop(0, i + 1, [&](int j) { body(i, j); }); });
  each(0, rows * (rows + 1) / 2, [&](int e) {
    int i = 0;
    loop(1, rows, [&](int row) { i += e >= row * (row + 1) / 2; });
    body(i, e - i * (i + 1) / 2);
  });
}

// Every thread adds the same pairs, so all get the same bits.
template <class T>
JMMSE_INLINE T over_team(T part) {
#pragma unroll
  for (int step = kTeam / 2; step > 0; step /= 2) part += from_thread(part, thread_number() ^ step);
  return part;
}

JMMSE_INLINE bool throughout_team(bool holds) {
  return kTeam == 1 ? holds : votes(!holds) >> (team_number() * kTeam) << (kWarp - kTeam) == 0;
}

// clang-format off
#include "../algorithm/matrix.h"
#include "group.h"
#include "../algorithm/paths.h"
// clang-format on

template <class Method>
JMMSE_INLINE void run(const Job& job, Count item, bool used) {
  Real registers[kInRegisters ? Fast::private_size(kN) : 1];
  Real* memory = kRetry ? reinterpret_cast<Real*>(own_scratch(job))
                        : reinterpret_cast<Real*>(shared_memory()) + team_number() * team_memory(job);
  Arena arena(memory, registers, kInRegisters, kTeam);
  Group group(job, item, used);
  Method(shape_of(job), arena).run(group);
}

template <class Method>
JMMSE_INLINE void run_pending(const Job& job) {
  for_each_pending(job, [&](Count item, bool used) { run<Method>(job, item, used); });
}

}  // namespace

JMMSE_KERNEL solve(JMMSE_PARAMETER Job job) {
  if constexpr (JMMSE_PATH == kCarefulPath) {
    run_pending<Careful>(job);
  } else if constexpr (JMMSE_PATH == kCarefulReversePath) {
    run_pending<CarefulReverse>(job);
  } else if constexpr (JMMSE_PATH == kWideFastPath) {
    run_pending<Fast>(job);
  } else if constexpr (JMMSE_PATH == kWideFastReversePath) {
    run_pending<FastReverse>(job);
  } else if (job.items() > 0) {
    Count item = block_number() * kTeams + team_number();
    bool used = item < job.items();
    if constexpr (JMMSE_PATH == kFastPath)
      run<Fast>(job, used ? item : job.items() - 1, used);
    else
      run<FastReverse>(job, used ? item : job.items() - 1, used);
  }
}

}  // namespace jmmse
