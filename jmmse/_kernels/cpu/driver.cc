// The CPU's FFI handler: picks the instruction set and the paths.
#include <atomic>
#include <cstring>
#include <string_view>
#include <vector>

#include "../call.h"
#include "kernels.h"
#include "pages.h"
#include "threads.h"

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

// One path, as threads.h takes it.
struct Stage {
  Path path;
  const Kernels* kernels;
  int lanes = kernels->lanes;
  bool takes_all = !is_retry(path);

  bool takes(const Job& job, Count item) const { return takes_all || job.is_pending(item); }
  Count workspace(const Job& job) const { return kernels->workspace(job.shape, path, false); }
  bool run(const Job& job, const Count* items, int count, void* memory, bool follows_another) const {
    return kernels->run(job, path, items, count, memory, follows_another);
  }
};

// From this many unknowns for each row, and this many in all, updating the factor row by row is the faster. Plain JAX
// has a larger ratio, since it makes several passes over the factor for each row.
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
  if (problems == 0) return ready();
  if (job.shape.has(kEarlierStatus) && !resume(job)) return ready();
  advise_huge_pages(results);
  const Kernels& kernels = kernels_for(fields[kBits], fields[kComplex], problems > 1);
  const Kernels& wide = kernels_for(64, fields[kComplex], problems > 1);
  std::vector<Stage> stages;
  for (Path path : paths_for(job.shape)) stages.push_back({path, is_retry(path) ? &wide : &kernels});

  const Shape& s = job.shape;
  double per_problem = 50 + 5.0 * s.n * (s.m + s.n), per_model = 1.0 * s.n * s.n * (s.m + s.n);
  if (s.has(kProjection)) per_problem = 50 + (4.0 + s.prior_cols) * (s.m + s.n), per_model = 0;
  if (s.noise_form == kDense) per_problem += 1.0 * s.m * s.m, per_model += 1.0 * s.m * s.m * (s.m / 6 + s.n);
  double work = (problems * per_problem + job.models * per_model) / kernels.lanes * (s.is_reverse() ? 4 : 1);
  Count threads = threads_for(pool, work);
  slice(job, kernels.lanes * (threads == 1 ? 1 : 4 * threads), kernels.lanes);
  // In the products, all the lanes of a group have one model.
  if (s.has(kProjection)) job.slices = divide_up(job.slices, kernels.lanes) * kernels.lanes;
  if (job.slices % kernels.lanes == 0) job.abreast = kernels.lanes;  // so that each group reads on where it left off
  return spread(pool, threads, kernels.lanes, job, std::move(stages));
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
