// The CPU's FFI handler: picks the instruction set and spreads groups of lanes over XLA's threads.
#include <atomic>
#include <cstdlib>
#include <memory>
#include <new>
#include <string_view>

#include "../call.h"
#include "kernels.h"

namespace jmmse {

#define JMMSE_DECLARE(name) extern const Kernels name##_32_0, name##_32_1, name##_64_0, name##_64_1
#define JMMSE_BY_TYPE(name)                                      \
  {                                                              \
    {&name##_32_0, &name##_32_1}, { &name##_64_0, &name##_64_1 } \
  }
JMMSE_DECLARE(scalar);
JMMSE_DECLARE(baseline);
#ifdef __x86_64__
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
#ifdef __x86_64__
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

// Memory for one group of lanes, taken when first needed.
class Workspace {
 public:
  void* get(Count bytes) {
    if (bytes <= Count(sizeof small_)) return small_;
    if (bytes > size_) {
      large_.reset();
      large_.reset(operator new(bytes, std::align_val_t(64)));
      size_ = bytes;
    }
    return large_.get();
  }

 private:
  struct Delete {
    void operator()(void* memory) const { operator delete(memory, std::align_val_t(64)); }
  };
  // A sanitizer sees overruns only of the heap block, which is exactly the size asked for.
#ifdef __SANITIZE_ADDRESS__
  alignas(64) char small_[1];
#else
  alignas(64) char small_[8192];
#endif
  std::unique_ptr<void, Delete> large_;
  Count size_ = 0;
};

// Rejected items wait until they fill a group, so that hard problems cost only their own time.
ffi::Error solve_items(const Job& job, const Kernels& kernels, Count begin, Count end, Workspace& workspace) try {
  Path path = job.shape.is_reverse() ? kFastReversePath : kFastPath;
  Path careful = job.shape.is_reverse() ? kCarefulReversePath : kCarefulPath;
  Count bytes = kernels.workspace(job.shape, path, false), items[kMaxLanes], rejected[kMaxLanes];
  int waiting = 0;
  auto take_care = [&] {
    kernels.run(job, careful, rejected, waiting, workspace.get(kernels.workspace(job.shape, careful, false)));
    waiting = 0;
  };
  for (Count first = begin; first < end; first += kernels.lanes) {
    int count = std::min<Count>(kernels.lanes, end - first);
    for (int lane = 0; lane < count; ++lane) items[lane] = first + lane;
    if (!kernels.run(job, path, items, count, workspace.get(bytes))) continue;
    for (int lane = 0; lane < count; ++lane) {
      if (job.needs_care(items[lane])) rejected[waiting++] = items[lane];
      if (waiting == kernels.lanes) take_care();
    }
  }
  if (waiting) take_care();
  return ffi::Error::Success();
} catch (const std::bad_alloc&) {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jmmse: out of memory for the kernel's workspace");
}

// Threads take chunks until none is left. None waits for another, which could deadlock the pool.
struct SharedWork {
  SharedWork(const Job& job, const Kernels& kernels, Count chunk)
      : job(job), kernels(kernels), chunk(chunk), done((job.items() + chunk - 1) / chunk) {}

  void help() {
    Workspace workspace;
    for (Count begin; (begin = next.fetch_add(chunk)) < job.items();) {
      done.CountDown(solve_items(job, kernels, begin, std::min(begin + chunk, job.items()), workspace));
    }
  }

  const Job job;
  const Kernels& kernels;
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

ffi::Future solve(ffi::ThreadPool pool, Fields fields, ffi::RemainingArgs args, ffi::RemainingRets results) {
  Job job = read_job(fields, args, results);
  Count problems = job.models * job.repeats;
  if (problems == 0) return ready(ffi::Error::Success());
  const Kernels& kernels = kernels_for(fields[kBits], fields[kComplex], problems > 1);

  const Shape& s = job.shape;
  double per_problem = 50 + 5.0 * s.n * (s.m + s.n), per_model = 1.0 * s.n * s.n * (s.m + s.n);
  if (s.noise_form == kDense) per_problem += 1.0 * s.m * s.m, per_model += 1.0 * s.m * s.m * (s.m / 6 + s.n);
  double work = (problems * per_problem + job.models * per_model) / kernels.lanes * (s.is_reverse() ? 4 : 1);
  Count threads = work < 2 * kWorkPerThread ? 1 : std::clamp<double>(pool.num_threads(), 1, work / kWorkPerThread);
  slice(job, kernels.lanes * (threads == 1 ? 1 : 4 * threads), kernels.lanes);
  if (threads == 1) {
    Workspace workspace;
    return ready(solve_items(job, kernels, 0, job.items(), workspace));
  }

  Count groups = (job.items() + kernels.lanes - 1) / kernels.lanes;
  Count chunk = std::max<Count>(1, groups / (threads * kChunksPerThread)) * kernels.lanes;
  auto shared = std::make_shared<SharedWork>(job, kernels, chunk);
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
