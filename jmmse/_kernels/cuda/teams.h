// What the kernels of the solve and of series share on a GPU: a team of threads for each problem, with one lane each.
// cuda.py defines the macros. Include it in the kernel's own namespace.
#pragma once

#define JMMSE_LANES 1

constexpr int kWarp = 32, kTeam = JMMSE_TEAM, kTeams = kWarp / kTeam;
constexpr bool kRetry = is_retry(Path(JMMSE_PATH));

JMMSE_INLINE unsigned team_number() { return thread_number() / kTeam; }

// The team's share of the workspace in global memory.
JMMSE_INLINE char* own_scratch(const Job& job) {
  return job.scratch + (block_number() * kTeams + team_number()) * job.team_bytes;
}

template <int Count, class F>
JMMSE_INLINE void unrolled(F body) {
#pragma unroll
  for (int i = 0; i < Count; ++i) body(i);
}

// Each warp looks through its share of the items, 32 at a time, and gathers those that are pending until it has one
// for every team. The shares interleave team by team, so that even a small batch is spread over all the warps.
// Then every team calls run(item, used). One that is not `used` repeats another's item.
template <class Run>
JMMSE_INLINE void for_each_pending(const Job& job, Run run) {
  auto item_at = [&](Count place) {
    return (place / kTeams * block_count() + block_number()) * kTeams + place % kTeams;
  };
  Count item = 0, next = 0, place = 0;
  unsigned pending = 0;
  for (int found = 0;; found = 0) {
    while (found < kTeams && (pending || item_at(next) < job.items())) {
      if (!pending) {
        place = next;
        next += kWarp;
        Count own = item_at(place + thread_number());
        pending = votes(own < job.items() && job.is_pending(own));
        continue;
      }
      while (!(pending & 1)) pending >>= 1, ++place;
      if (int(team_number()) >= found++) item = item_at(place);
      pending &= ~1u;
    }
    if (found == 0) return;
    run(item, int(team_number()) < found);
  }
}

// clang-format off
#include "../algorithm/precision.h"
#include "../algorithm/one_lane.h"
#include "../algorithm/scalar.h"
#include "../algorithm/memory.h"
// clang-format on
