// Spreads a job's items over XLA's threads, and takes each through the stages of its method.
#pragma once

#include <atomic>
#include <memory>
#include <new>
#include <utility>
#include <vector>

#include "../call.h"
#include "kernels.h"

namespace jmmse {

// Waking a thread takes about as long as this many multiply-adds.
constexpr double kWorkPerThread = 1e5;
constexpr int kChunksPerThread = 8;
constexpr int kMaxLanes = 16;

struct Stage {
  Path path;
  const Kernels* kernels;
};

struct Schedule {
  std::vector<Stage> stages;
  Count threads;
  int lanes;  // a thread takes a whole number of groups of this many items
};

// How many threads so many multiply-adds are worth.
inline Count threads_for(double work, Count most) {
  return work < 2 * kWorkPerThread ? 1 : std::max(1.0, std::min<double>(most, work / kWorkPerThread));
}

inline ffi::Future ready(ffi::Error error = ffi::Error::Success()) {
  ffi::Promise promise;
  ffi::Future future(promise);
  error.success() ? promise.SetAvailable() : promise.SetError(error);
  return future;
}

// One stage, with its memory and the items that wait for it. They wait until they fill a group of lanes, so that
// hard problems cost only their own time.
class Queue {
 public:
  Queue(const Job& job, const std::vector<Stage>& stages, size_t index = 0)
      : job_(job),
        path_(stages[index].path),
        kernels_(*stages[index].kernels),
        is_retry_(is_retry(path_)),
        next_(index + 1 == stages.size() ? nullptr : new Queue(job, stages, index + 1)) {}

  ffi::Error solve(Count begin, Count end) try {
    for (Count item = begin; item < end; ++item) add(item);
    finish();
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jmmse: out of memory for the kernel's workspace");
  }

 private:
  void add(Count item) {
    if (is_retry_ && !job_.is_pending(item)) return;
    items_[waiting_++] = item;
    if (waiting_ == kernels_.lanes) run_waiting();
  }

  void finish() {
    if (waiting_) run_waiting();
    if (next_) next_->finish();
  }

  void run_waiting() {
    int count = std::exchange(waiting_, 0);
    bool follows_another = workspace_ != nullptr;
    if (!follows_another) workspace_.reset(operator new(kernels_.workspace(job_.shape, path_, false), kAlignment));
    if (!kernels_.run(job_, path_, items_, count, workspace_.get(), follows_another) || !next_) return;
    for (int lane = 0; lane < count; ++lane) next_->add(items_[lane]);
  }

  static constexpr std::align_val_t kAlignment{64};
  struct Delete {
    void operator()(void* memory) const { operator delete(memory, kAlignment); }
  };

  const Job& job_;
  const Path path_;
  const Kernels kernels_;
  const bool is_retry_;
  const std::unique_ptr<Queue> next_;
  std::unique_ptr<void, Delete> workspace_;
  Count items_[kMaxLanes];
  int waiting_ = 0;
};

// Threads take chunks of items until none is left. None waits for another, which could deadlock the pool.
struct SharedWork {
  SharedWork(const Job& job, std::vector<Stage> stages, Count chunk)
      : job(job), stages(std::move(stages)), chunk(chunk), done(divide_up(job.items(), chunk)) {}

  void help() {
    Queue queue(job, stages);
    for (Count begin; (begin = next.fetch_add(chunk)) < job.items();) {
      done.CountDown(queue.solve(begin, std::min(begin + chunk, job.items())));
    }
  }

  const Job job;
  const std::vector<Stage> stages;
  const Count chunk;
  ffi::CountDownPromise done;
  std::atomic<Count> next = 0;
};

inline ffi::Future spread(ffi::ThreadPool& pool, const Job& job, Schedule schedule) {
  auto& [stages, threads, lanes] = schedule;
  if (threads == 1) return ready(Queue(job, stages).solve(0, job.items()));
  Count groups = divide_up(job.items(), lanes);
  Count chunk = std::max<Count>(1, groups / (threads * kChunksPerThread)) * lanes;
  auto shared = std::make_shared<SharedWork>(job, std::move(stages), chunk);
  ffi::Future future(shared->done);
  for (Count i = 1; i < std::min(threads, groups); ++i) pool.Schedule([shared] { shared->help(); });
  shared->help();
  return future;
}

}  // namespace jmmse
