// The CPU's FFI handler: picks the instruction set and spreads groups of lanes over XLA's threads.
#include <atomic>
#include <cstring>
#include <memory>
#include <new>
#include <string_view>
#include <utility>
#include <vector>

#include "../call.h"
#include "kernels.h"
#include "pages.h"

namespace jmmse {

#define JMMSE_DECLARE(name) extern const Kernels name##_32_0, name##_32_1, name##_64_0, name##_64_1
#define JMMSE_BY_TYPE(name)                                      \
  {                                                              \
    {&name##_32_0, &name##_32_1}, { &name##_64_0, &name##_64_1 } \
  }
JMMSE_DECLARE(scalar);
JMMSE_DECLARE(baseline);
#ifdef JMMSE_AVX
JMMSE_DECLARE(avx2);
JMMSE_DECLARE(avx512);
#endif

namespace {

struct InstructionSet {
  const char* name;
  bool supported;
  const Kernels* kernels[2][2];
};

// Narrowest first.
const InstructionSet kInstructionSets[] = {
    {"scalar", true, JMMSE_BY_TYPE(scalar)},
    {"baseline", true, JMMSE_BY_TYPE(baseline)},
#ifdef JMMSE_AVX
    {"avx2", __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"), JMMSE_BY_TYPE(avx2)},
    {"avx512",
     __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512bw"),
     JMMSE_BY_TYPE(avx512)},
#endif
};

const InstructionSet* widest() {
  const InstructionSet* best = nullptr;
  for (const InstructionSet& set : kInstructionSets) best = set.supported ? &set : best;
  return best;
}

std::atomic<const InstructionSet*> chosen = widest();

constexpr int kMaxLanes = 16;
// Waking a thread takes about as long as this many multiply-adds.
constexpr double kWorkPerThread = 1e5;
constexpr int kChunksPerThread = 8;

// One path, with its memory and the items that wait for it. They wait until they fill a group of lanes, so that
// hard problems cost only their own time.
class Queue {
 public:
  Queue(const Job& job, Path path, const Kernels& kernels, std::unique_ptr<Queue> next)
      : job_(job), path_(path), kernels_(kernels), next_(std::move(next)) {}

  void add(Count item) {
    items_[waiting_++] = item;
    if (waiting_ == kernels_.lanes) solve_waiting();
  }

  void finish() {
    if (waiting_) solve_waiting();
    if (next_) next_->finish();
  }

 private:
  void solve_waiting() {
    bool follows_another = workspace_ != nullptr;
    if (!follows_another) workspace_.reset(operator new(kernels_.workspace(job_.shape, path_, false), kAlignment));
    int count = std::exchange(waiting_, 0);
    if (!kernels_.run(job_, path_, items_, count, workspace_.get(), follows_another)) return;
    for (int lane = 0; lane < count; ++lane) {
      if (job_.is_pending(items_[lane])) next_->add(items_[lane]);
    }
  }

  static constexpr std::align_val_t kAlignment{64};
  struct Delete {
    void operator()(void* memory) const { operator delete(memory, kAlignment); }
  };

  const Job& job_;
  const Path path_;
  const Kernels& kernels_;
  const std::unique_ptr<Queue> next_;
  std::unique_ptr<void, Delete> workspace_;
  Count items_[kMaxLanes];
  int waiting_ = 0;
};

// The kernels in the precision of the arrays, and in double precision.
struct KernelPair {
  const Kernels &own, &wide;
};

// From this many unknowns for each row, and this many in all, updating the factor row by row is the faster.
constexpr int kUnknownsPerRow = 4, kLeastUnknowns = 9;

bool has_few_rows(const Shape& s) {
  bool only_posterior = !s.is_reverse() && !s.has(kGain) && !s.has(kMultiplier) && !s.has(kPrecision);
  return only_posterior && s.m > 0 && s.n >= kLeastUnknowns && s.m * kUnknownsPerRow <= s.n;
}

// The paths that a problem takes in turn, until one settles it.
std::vector<Path> paths_for(const Shape& s) {
  if (s.is_routine()) return {kRoutinePath};
  if (s.is_reverse() && s.stored_single) return {kFastReversePath, kWideFastReversePath, kCarefulReversePath};
  if (s.is_reverse()) return {kFastReversePath, kCarefulReversePath};
  std::vector<Path> paths;
  if (!s.has(kEarlierStatus)) paths.push_back(has_few_rows(s) ? kFewRowsPath : kFastPath);
  if (has_few_rows(s) && (s.stored_single || paths.empty())) paths.push_back(kWideFewRowsPath);
  if (has_few_rows(s) || s.stored_single || paths.empty()) paths.push_back(kWideFastPath);
  paths.push_back(kCarefulPath);
  return paths;
}

// A thread's queues, one for each path.
class Solver {
 public:
  Solver(const Job& job, KernelPair kernels) : job_(job) {
    std::vector<Path> paths = paths_for(job.shape);
    for (auto path = paths.rbegin(); path != paths.rend(); ++path) {
      first_ = std::make_unique<Queue>(job, *path, is_retry(*path) ? kernels.wide : kernels.own, std::move(first_));
    }
  }

  ffi::Error solve(Count begin, Count end) try {
    bool resumes = job_.shape.has(kEarlierStatus);
    for (Count item = begin; item < end; ++item) {
      if (!resumes || job_.is_pending(item)) first_->add(item);
    }
    first_->finish();
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jmmse: out of memory for the kernel's workspace");
  }

 private:
  const Job& job_;
  std::unique_ptr<Queue> first_;
};

// Threads take chunks until none is left. None waits for another, which could deadlock the pool.
struct SharedWork {
  SharedWork(const Job& job, KernelPair kernels, Count chunk)
      : job(job), kernels(kernels), chunk(chunk), done((job.items() + chunk - 1) / chunk) {}

  void help() {
    Solver solver(job, kernels);
    for (Count begin; (begin = next.fetch_add(chunk)) < job.items();) {
      done.CountDown(solver.solve(begin, std::min(begin + chunk, job.items())));
    }
  }

  const Job job;
  const KernelPair kernels;
  const Count chunk;
  ffi::CountDownPromise done;
  std::atomic<Count> next = 0;
};

ffi::Future ready(ffi::Error error) {
  ffi::Promise promise;
  ffi::Future future(promise);
  error.success() ? promise.SetAvailable() : promise.SetError(error);
  return future;
}

// Starts from the earlier status, and returns whether that leaves any problem pending.
bool resume(const Job& job) {
  const Array& earlier = job.arrays[kEarlierStatus];
  memcpy(job.arrays[kStatus].data, earlier.data, earlier.bytes);
  const int* status = reinterpret_cast<const int*>(earlier.data);
  return std::any_of(status, status + earlier.bytes / sizeof(int), [](int code) { return code < 0; });
}

ffi::Future solve(ffi::ThreadPool pool, Fields fields, ffi::RemainingArgs args, ffi::RemainingRets results) {
  Job job = read_job(fields, args, results);
  Count problems = job.models * job.repeats;
  if (problems == 0) return ready(ffi::Error::Success());
  if (job.shape.has(kEarlierStatus) && !resume(job)) return ready(ffi::Error::Success());
  advise_huge_pages(results);
  const Kernels& kernels = kernels_for(fields[kBits], fields[kComplex], problems > 1);
  KernelPair pair{kernels, kernels_for(64, fields[kComplex], problems > 1)};

  const Shape& s = job.shape;
  double per_problem = 50 + 5.0 * s.n * (s.m + s.n), per_model = 1.0 * s.n * s.n * (s.m + s.n);
  if (s.has(kProjection)) per_problem = 50 + (4.0 + s.prior_cols) * (s.m + s.n), per_model = 0;
  if (s.noise_form == kDense) per_problem += 1.0 * s.m * s.m, per_model += 1.0 * s.m * s.m * (s.m / 6 + s.n);
  double work = (problems * per_problem + job.models * per_model) / kernels.lanes * (s.is_reverse() ? 4 : 1);
  Count threads = work < 2 * kWorkPerThread ? 1 : std::clamp<double>(pool.num_threads(), 1, work / kWorkPerThread);
  slice(job, kernels.lanes * (threads == 1 ? 1 : 4 * threads), kernels.lanes);
  // In the products, all the lanes of a group have one model.
  if (s.has(kProjection)) job.slices = (job.slices + kernels.lanes - 1) / kernels.lanes * kernels.lanes;
  if (job.slices % kernels.lanes == 0) job.abreast = kernels.lanes;  // so that each group reads on where it left off
  if (threads == 1) return ready(Solver(job, pair).solve(0, job.items()));

  Count groups = (job.items() + kernels.lanes - 1) / kernels.lanes;
  Count chunk = std::max<Count>(1, groups / (threads * kChunksPerThread)) * kernels.lanes;
  auto shared = std::make_shared<SharedWork>(job, pair, chunk);
  ffi::Future future(shared->done);
  for (Count i = 1; i < std::min(threads, groups); ++i) pool.Schedule([shared] { shared->help(); });
  shared->help();
  return future;
}

}  // namespace

const Kernels& kernels_for(int bits, bool complex, bool vector) {
  return *(vector ? chosen.load() : kInstructionSets)->kernels[bits == 64][complex];
}

}  // namespace jmmse

JMMSE_EXPORT XLA_FFI_Error* jmmse_cpu(XLA_FFI_CallFrame*);
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jmmse_cpu, jmmse::solve,
    xla::ffi::Ffi::Bind().Ctx<xla::ffi::ThreadPool>().Attr<jmmse::Fields>("fields").RemainingArgs().RemainingRets());

// Uses the named instruction set from now on, if this processor has it. For tests and benchmarks.
JMMSE_EXPORT bool jmmse_use_instruction_set(const char* name) {
  for (const jmmse::InstructionSet& set : jmmse::kInstructionSets) {
    if (set.supported && std::string_view(name) == set.name) return jmmse::chosen = &set, true;
  }
  return false;
}
