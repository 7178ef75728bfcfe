// The FFI handler of the Kalman filter and the smoother: picks the kernels and spreads the series over XLA's threads.
#include <vector>

#include "../../call.h"
#include "../../cpu/kernels.h"
#include "../../cpu/pages.h"
#include "../../cpu/threads.h"
#include "kernels.h"

namespace jmmse::series {

#define JMMSE_DECLARE(name) extern const Kernels series_##name##_32, series_##name##_64, series_##name##_one
#define JMMSE_SET(name) \
  { series_##name##_32, series_##name##_64, series_##name##_one }
JMMSE_DECLARE(baseline);
#ifdef JMMSE_AVX
JMMSE_DECLARE(avx2);
JMMSE_DECLARE(avx512);
#endif

namespace {

struct KernelSet {
  const Kernels &fast, &careful, &one_lane;
};

// Narrowest first.
const KernelSet kKernelSets[] = {
    JMMSE_SET(baseline),
#ifdef JMMSE_AVX
    JMMSE_SET(avx2),
    JMMSE_SET(avx512),
#endif
};

// Those with the instruction set of the solver.
KernelSet chosen_kernels() {
  int lanes = kernels_for(32, false, true).lanes;
  for (const KernelSet& set : kKernelSets) {
    if (set.fast.lanes == lanes) return set;
  }
  return {kKernelSets->one_lane, kKernelSets->one_lane, kKernelSets->one_lane};
}

// The attribute that native.py writes: these fields, then the slot of each argument and result.
enum Field { kGivenSingle, kSmooth, kDenseNoise, kFactoredProcess, kDensePrior, kDenseProcess, kFields };

// More series to a lane would save little on their covariances, and would not fit the cache.
constexpr Count kMaxBundle = 64;

// Batch axes are read from the buffers, since a device may hold only a part of each. Those along which only the data
// differ go innermost, so that a model's series are numbered in a row.
Job read_job(Fields fields, ffi::RemainingArgs args, ffi::RemainingRets results) {
  Job job{};
  Shape& s = job.shape;
  BatchLayout layouts[kSlots];
  for (size_t i = 0; i < args.size() + results.size(); ++i) {
    ffi::AnyBuffer buffer =
        i < args.size() ? *args.get<ffi::AnyBuffer>(i) : **results.get<ffi::AnyBuffer>(i - args.size());
    int slot = fields[kFields + i], rank = buffer.dimensions().size() - 2;
    const int64_t* sizes = buffer.dimensions().begin();
    Count width = ffi::ByteWidth(buffer.element_type()), steps = sizes[rank], entries = sizes[rank + 1];
    layouts[slot] = {sizes, rank, width * steps * entries};
    job.arrays[slot] = {static_cast<char*>(buffer.untyped_data()), Count(buffer.size_bytes()), int(entries), {}};
    s.slots |= Count(1) << slot;
    s.varying |= Count(steps != 1) << slot;
    if (slot == kY) s.steps = steps, s.m = entries, s.stored_single = width == sizeof(float);
  }
  s.n = job.arrays[kPriorMean].entries;
  s.prior_cols = job.arrays[kPrior].entries / s.n;
  s.process_cols = job.arrays[kProcess].entries / s.n;
  s.given_single = fields[kGivenSingle], s.smooth = fields[kSmooth], s.dense_noise = fields[kDenseNoise];
  s.factored_process = fields[kFactoredProcess];
  s.dense_prior = fields[kDensePrior], s.dense_process = fields[kDenseProcess];

  const BatchLayout& batch = layouts[kStatus];
  job.models = job.repeats = 1;
  for (bool of_models : {false, true}) {
    for (int axis = batch.rank - 1; axis >= 0; --axis) {
      bool model_differs = false;
      for (Slot slot : {kPrior, kFlat, kH, kNoise, kMask, kTransition, kProcess, kFactor, kCov, kVar, kInnovationVar}) {
        model_differs |= layouts[slot].spans(axis);
      }
      if (!batch.spans(axis) || model_differs != of_models) continue;
      (of_models ? job.models : job.repeats) *= batch.sizes[axis];
      for (int slot = 0; slot < kSlots; ++slot) job.arrays[slot].stride[job.axes] = layouts[slot].stride(axis);
      job.size[job.axes++] = batch.sizes[axis];
    }
  }
  if (job.axes == 0) job.size[job.axes++] = 1;
  s.shared = job.repeats > 1;
  return job;
}

// Splits each model's series into bundles, until they fill whole groups of lanes for every thread.
void make_bundles(Job& job, Count lanes, Count threads) {
  Count width = lanes * threads, items = divide_up(job.models * divide_up(job.repeats, kMaxBundle), width) * width;
  job.slices = std::min(items / job.models, job.repeats);
  job.shape.bundle = divide_up(job.repeats, job.slices);
}

// One kernel, as threads.h takes it.
struct Stage {
  const Kernels* kernels;
  bool is_retry;
  int lanes = kernels->lanes;

  Count workspace(const Job& job) const { return kernels->workspace(job.shape); }

  bool takes(const Job& job, Count item) const {
    for (int member = 0; is_retry && member < job.shape.bundle; ++member) {
      if (job.is_pending(job.series(item, member))) return true;
    }
    return !is_retry;
  }

  bool run(const Job& job, const Count* items, int count, void* memory, bool) const {
    kernels->run(job, items, count, is_retry, memory);
    return true;
  }
};

ffi::Future run(ffi::ThreadPool pool, Fields fields, ffi::RemainingArgs args, ffi::RemainingRets results) {
  Job job = read_job(fields, args, results);
  advise_huge_pages(results);
  const Shape& s = job.shape;
  Count count = job.models * job.repeats;
  if (count == 0) return ready();
  // One lane fills its vectors from a matrix's columns, which pays if they are long and the series are few.
  KernelSet kernels = chosen_kernels();
  bool is_one_lane = count <= s.n / 8 || &kernels.fast == &kernels.one_lane, is_fast = s.stored_single && !is_one_lane;
  const Kernels& first = is_one_lane ? kernels.one_lane : is_fast ? kernels.fast : kernels.careful;

  double work = 1.0 * s.steps * (s.n + s.m + 8) * s.n * (job.models * s.n + count) * (s.goes_back() ? 4 : 1);
  Count threads = threads_for(pool, work / first.lanes);
  make_bundles(job, first.lanes, threads);
  std::vector<Stage> stages = {{&first, false}};
  if (is_fast) stages.push_back({&kernels.careful, true});
  return spread(pool, threads, first.lanes, job, std::move(stages));
}

}  // namespace
}  // namespace jmmse::series

JMMSE_EXPORT XLA_FFI_Error* jmmse_series_cpu(XLA_FFI_CallFrame*);
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jmmse_series_cpu, jmmse::series::run,
    xla::ffi::Ffi::Bind().Ctx<xla::ffi::ThreadPool>().Attr<jmmse::Fields>("fields").RemainingArgs().RemainingRets());
