// Spreads a job's items over XLA's threads, and takes each through the stages of its method.
//
// A Stage has a number of `lanes`, says whether it `takes(job, item)`, asks for `workspace(job)` bytes, and can
// `run(job, items, count, memory, follows_another)`, which returns whether that may leave any item pending.
#pragma once

#include <atomic>
#include <memory>
#include <new>
#include <utility>
#include <vector>

#include "../call.h"

namespace jmmse {

// Waking a thread takes about as long as this many multiply-adds.
constexpr double kWorkPerThread = 1e5;
constexpr int kChunksPerThread = 8;
constexpr int kMaxLanes = 16;

inline Count divide_up(Count a, Count b) { return (a + b - 1) / b; }

// How many threads so many multiply-adds are worth.
inline Count threads_for(ffi::ThreadPool& pool, double work) {
  return work < 2 * kWorkPerThread ? 1 : std::max(1.0, std::min<double>(pool.num_threads(), work / kWorkPerThread));
}

inline ffi::Future ready(ffi::Error error = ffi::Error::Success()) {
  ffi::Promise promise;
  ffi::Future future(promise);
  error.success() ? promise.SetAvailable() : promise.SetError(error);
  return future;
}

// One stage, with its memory and the items that wait for it. They wait until they fill a group of lanes, so that
// hard problems cost only their own time.
template <class AnyJob, class Stage>
class Queue {
 public:
  Queue(const AnyJob& job, const Stage* stage, const Stage* end)
      : job_(job), stage_(*stage), next_(stage + 1 == end ? nullptr : new Queue(job, stage + 1, end)) {}

  ffi::Error solve(Count begin, Count end) try {
    for (Count item = begin; item < end; ++item) add(item);
    finish();
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jmmse: out of memory for the kernel's workspace");
  }

 private:
  void add(Count item) {
    if (!stage_.takes(job_, item)) return;
    items_[waiting_++] = item;
    if (waiting_ == stage_.lanes) run_waiting();
  }

  void finish() {
    if (waiting_) run_waiting();
    if (next_) next_->finish();
  }

  void run_waiting() {
    int count = std::exchange(waiting_, 0);
    bool follows_another = workspace_ != nullptr;
    if (!follows_another) workspace_.reset(operator new(stage_.workspace(job_), kAlignment));
    if (!stage_.run(job_, items_, count, workspace_.get(), follows_another) || !next_) return;
    for (int lane = 0; lane < count; ++lane) next_->add(items_[lane]);
  }

  static constexpr std::align_val_t kAlignment{64};
  struct Delete {
    void operator()(void* memory) const { operator delete(memory, kAlignment); }
  };

  const AnyJob& job_;
  const Stage stage_;
  const std::unique_ptr<Queue> next_;
  std::unique_ptr<void, Delete> workspace_;
  Count items_[kMaxLanes];
  int waiting_ = 0;
};

// Threads take chunks of items until none is left. None waits for another, which could deadlock the pool.
template <class AnyJob, class Stage>
struct SharedWork {
  SharedWork(const AnyJob& job, std::vector<Stage> stages, Count chunk)
      : job(job), stages(std::move(stages)), chunk(chunk), done(divide_up(job.items(), chunk)) {}

  void help() {
    Queue queue(job, stages.data(), stages.data() + stages.size());
    for (Count begin; (begin = next.fetch_add(chunk)) < job.items();) {
      done.CountDown(queue.solve(begin, std::min(begin + chunk, job.items())));
    }
  }

  const AnyJob job;
  const std::vector<Stage> stages;
  const Count chunk;
  ffi::CountDownPromise done;
  std::atomic<Count> next = 0;
};

// A chunk is a whole number of groups of `lanes` items.
template <class AnyJob, class Stage>
ffi::Future spread(ffi::ThreadPool& pool, Count threads, Count lanes, const AnyJob& job, std::vector<Stage> stages) {
  if (threads == 1) return ready(Queue(job, stages.data(), stages.data() + stages.size()).solve(0, job.items()));
  Count groups = divide_up(job.items(), lanes);
  Count chunk = std::max<Count>(1, groups / (threads * kChunksPerThread)) * lanes;
  auto shared = std::make_shared<SharedWork<AnyJob, Stage>>(job, std::move(stages), chunk);
  ffi::Future future(shared->done);
  for (Count i = 1; i < std::min(threads, groups); ++i) pool.Schedule([shared] { shared->help(); });
  shared->help();
  return future;
}

}  // namespace jmmse
