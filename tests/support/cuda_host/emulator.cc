// A warp on a CPU: 32 coroutines, each of which runs alone until it meets the others at a barrier, a vote or a shuffle.
//
// Of those three, only a barrier orders memory on a GPU. So kernels are compiled with -fsanitize=thread, which makes
// them report every read and write to the hooks at the end of this file. Two threads that touch one word between two
// barriers are a fault if either writes, whether or not it changes the answer here. Shared memory starts as NaN, and a
// copy lands only when it is waited for. A thread's local memory is its stack, which the sanitizers watch.
#include <ucontext.h>

#include <algorithm>
#include <vector>

#include "warp.h"

namespace emulator {
namespace {

constexpr int kThreads = 32, kWord = 4;
constexpr long kGuardBytes = 4096;

enum Meeting { kBarrier, kVote, kShuffle, kEnd };

struct Copy {
  void* to;
  const void* from;
  int bytes;
};

// The compiler's own jumps are used, since AddressSanitizer intercepts the library's and knows only one stack.
using Jump = void* [5];

struct Thread {
  Jump resume;
  bool started;
  Meeting waits_at;
  long long offered;
  std::vector<Copy> copies;
  alignas(16) char stack[1 << 18];
};

// A bit for each thread that has touched a word since a barrier.
struct Touches {
  long barrier;
  unsigned readers, writers;
};

struct Region {
  const char *begin, *end;
  bool holds(const void* at) const { return at >= begin && at < end; }
};

Kernel* kernel;
const jmmse::Job* job;
long long block, blocks, offers[kThreads];
long barriers;
const char* fault;

Thread threads[kThreads];
int current;
Jump scheduler;

// The block's own workspace, and the memory around it that it must leave alone.
Region workspace, surroundings;
std::vector<Touches> touches;

// A caller must not count on any register that these seem to leave alone, hence noipa.
[[gnu::noipa, noreturn]] void jump(Jump to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] void meet(Meeting meeting, long long offered = 0) {
  threads[current].waits_at = meeting;
  threads[current].offered = offered;
  if (!__builtin_setjmp(threads[current].resume)) jump(scheduler);
}

void thread_main() {
  kernel(*job);
  meet(kEnd);
}

[[gnu::noipa]] void start(Thread& thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {thread.stack, 0, sizeof thread.stack};
  makecontext(&context, thread_main, 0);
  thread.started = true;
  setcontext(&context);
}

[[gnu::noipa]] void run_to_meeting(Thread& thread) {
  if (!__builtin_setjmp(scheduler)) thread.started ? jump(thread.resume) : start(thread);
}

void run_block() {
  for (Thread& thread : threads) thread.started = false, thread.copies.clear();
  for (Meeting meeting = kBarrier; meeting != kEnd && !fault;) {
    barriers += meeting == kBarrier;
    for (current = 0; current < kThreads; ++current) run_to_meeting(threads[current]);
    meeting = threads[0].waits_at;
    for (int i = 0; i < kThreads; ++i) {
      if (threads[i].waits_at != meeting) fault = "the threads of a warp went different ways";
      offers[i] = threads[i].offered;
    }
  }
}

void touch(const void* at, long bytes, bool writes) {
  if (!surroundings.holds(at)) return;
  if (!workspace.holds(at) || !workspace.holds(static_cast<const char*>(at) + bytes - 1)) {
    fault = "a thread went outside its block's memory";
    return;
  }
  long offset = static_cast<const char*>(at) - workspace.begin;
  unsigned own = 1u << current;
  for (long word = offset / kWord; word * kWord < offset + bytes; ++word) {
    Touches& so_far = touches[word];
    if (so_far.barrier != barriers) so_far = {barriers, 0, 0};
    if ((so_far.writers | (writes ? so_far.readers : 0)) & ~own) fault = "two threads raced for one word";
    (writes ? so_far.writers : so_far.readers) |= own;
  }
}

}  // namespace

const char* run_grid(Kernel* solve, const jmmse::Job* work, unsigned count, int shared_bytes) {
  kernel = solve, job = work, blocks = count, fault = nullptr;
  long bytes = shared_bytes ? shared_bytes : job->team_bytes * (kThreads / job->shape.team);
  touches.assign(bytes / kWord, {});
  // There is no scratch memory for the threads that have no series.
  long scratch_bytes = blocks * bytes;
  if (job->shape.is_series()) scratch_bytes = std::min<long>(scratch_bytes, job->items() * job->team_bytes);
  std::vector<char> shared;
  for (block = 0; block < blocks && !fault; ++block) {
    shared.assign(shared_bytes + 2 * kGuardBytes, char(0xff));
    const char* begin = shared_bytes ? shared.data() + kGuardBytes : job->scratch + block * bytes;
    workspace = {begin, begin + bytes};
    surroundings = shared_bytes ? Region{shared.data(), shared.data() + shared.size()}
                                : Region{job->scratch, job->scratch + scratch_bytes};
    run_block();
  }
  return fault;
}

long long shuffle(long long bits, int thread) {
  meet(kShuffle, bits);
  return offers[thread];
}

void start_copy(void* shared, const void* global, int bytes) {
  touch(shared, bytes, true);
  if (!fault) memset(shared, 0xff, bytes), threads[current].copies.push_back({shared, global, bytes});
}

}  // namespace emulator

using namespace emulator;

char* shared_memory() { return const_cast<char*>(workspace.begin); }
unsigned thread_number() { return current; }
long long block_number() { return block; }
long long block_count() { return blocks; }
void sync_warp() { meet(kBarrier); }

unsigned votes(bool vote) {
  meet(kVote, vote);
  unsigned all = 0;
  for (int i = 0; i < kThreads; ++i) all |= unsigned(offers[i]) << i;
  return all;
}

void finish_copies() {
  for (const Copy& copy : threads[current].copies) {
    touch(copy.to, copy.bytes, true);
    memcpy(copy.to, copy.from, copy.bytes);
  }
  threads[current].copies.clear();
}

extern "C" {
#define JMMSE_HOOKS(bytes)                                       \
  void __tsan_read##bytes(void* at) { touch(at, bytes, false); } \
  void __tsan_write##bytes(void* at) { touch(at, bytes, true); }
JMMSE_HOOKS(1)
JMMSE_HOOKS(2)
JMMSE_HOOKS(4)
JMMSE_HOOKS(8) JMMSE_HOOKS(16)

    void __tsan_read_range(void* at, long bytes) {
  touch(at, bytes, false);
}
void __tsan_write_range(void* at, long bytes) { touch(at, bytes, true); }
void __tsan_init() {}
}
