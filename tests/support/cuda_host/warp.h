// Stands in for the kernel's warp.h, so that the device code runs on a CPU.
//
// A warp is 32 coroutines. Each runs alone from one barrier to the next, and their order flips at
// every barrier, so a missing barrier changes the answer. Copies land only when waited for, and
// shared memory starts as NaN. The shape is read at run time, so one build serves many.
#pragma once

#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#include "job.h"

#define JMMSE_KERNEL extern "C" void
#define JMMSE_PARAMETER const
#define JMMSE_SHAPE emulator::shape
#define JMMSE_TEAM_MEMORY emulator::team_memory
#define JMMSE_N 12

extern "C" void solve(jmmse::Job);

namespace emulator {

constexpr int kThreads = 32, kGuard = 4096;

struct Copy {
  void* to;
  const void* from;
  int bytes;
};

struct Thread {
  ucontext_t context;
  jmp_buf resume;
  bool started, finished;
  long long offered;
  int pending;
  Copy copies[1 << 13];
  alignas(16) char stack[1 << 18];
};

static jmmse::Shape shape;
static int team_memory, current;
static long long block, blocks;
static const jmmse::Job* job;
static Thread threads[kThreads];
static jmp_buf scheduler;
alignas(16) static char memory[99 * 1024 + kGuard];

inline void barrier() {
  if (!_setjmp(threads[current].resume)) _longjmp(scheduler, 1);
}

inline void thread_main() {
  solve(*job);
  threads[current].finished = true;
  _longjmp(scheduler, 1);
}

inline void run_to_barrier(Thread& thread) {
  if (_setjmp(scheduler)) return;
  if (thread.started) _longjmp(thread.resume, 1);
  thread.started = true;
  getcontext(&thread.context);
  thread.context.uc_stack = {thread.stack, 0, sizeof thread.stack};
  makecontext(&thread.context, thread_main, 0);
  setcontext(&thread.context);
}

// Returns false if some threads finish while others wait, or if they write past their memory.
inline bool run_block(int shared_bytes) {
  memset(memory, 0xff, shared_bytes + kGuard);
  for (Thread& thread : threads) thread.started = thread.finished = thread.pending = 0;
  int finished = 0;
  for (int round = block; !finished; ++round) {
    for (int i = 0; i < kThreads; ++i) {
      current = round % 2 ? kThreads - 1 - i : i;
      run_to_barrier(threads[current]);
      finished += threads[current].finished;
    }
  }
  for (int i = 0; i < kGuard; ++i) {
    if (memory[shared_bytes + i] != char(0xff)) return false;
  }
  return finished == kThreads;
}

extern "C" bool run_grid(const jmmse::Shape* specialised, int reals, const jmmse::Job* work, unsigned count,
                         int shared_bytes) {
  shape = *specialised, team_memory = reals, job = work, blocks = count;
  for (block = 0; block < blocks; ++block) {
    if (!run_block(shared_bytes)) return false;
  }
  return true;
}

}  // namespace emulator

inline char* shared_memory() { return emulator::memory; }
inline unsigned thread_number() { return emulator::current; }
inline long long block_number() { return emulator::block; }
inline long long block_count() { return emulator::blocks; }
inline void sync_warp() { emulator::barrier(); }

template <class T>
T from_thread(T value, int thread) {
  memcpy(&emulator::threads[thread_number()].offered, &value, sizeof value);
  sync_warp();
  memcpy(&value, &emulator::threads[thread].offered, sizeof value);
  sync_warp();
  return value;
}

inline unsigned votes(bool vote) {
  emulator::threads[thread_number()].offered = vote;
  sync_warp();
  unsigned all = 0;
  for (int i = 0; i < emulator::kThreads; ++i) all |= unsigned(emulator::threads[i].offered) << i;
  sync_warp();
  return all;
}

template <class T>
void start_copy(T* shared, const T* global) {
  emulator::Thread& thread = emulator::threads[thread_number()];
  thread.copies[thread.pending++] = {shared, global, sizeof(T)};
}

inline void finish_copies() {
  emulator::Thread& thread = emulator::threads[thread_number()];
  for (int i = 0; i < thread.pending; ++i) memcpy(thread.copies[i].to, thread.copies[i].from, thread.copies[i].bytes);
  thread.pending = 0;
}
