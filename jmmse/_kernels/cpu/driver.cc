// The CPU's FFI handler: picks the paths, and how the problems are shared among lanes and threads.
#include <vector>

#include "../call.h"
#include "kernels.h"
#include "pages.h"
#include "threads.h"

namespace jmmse {
namespace {

// The paths that a problem takes in turn, until one settles it.
std::vector<Path> paths_for(const Shape& s) {
  if (s.is_routine()) return {kRoutinePath};
  if (s.is_reverse() && s.stored_single) return {kFastReversePath, kWideFastReversePath, kCarefulReversePath};
  if (s.is_reverse()) return {kFastReversePath, kCarefulReversePath};
  std::vector<Path> paths;
  if (!s.has(kEarlierStatus)) paths.push_back(s.row_by_row ? kFewRowsPath : kFastPath);
  if (s.row_by_row && (s.stored_single || paths.empty())) paths.push_back(kWideFewRowsPath);
  if (s.row_by_row || s.stored_single || paths.empty()) paths.push_back(kWideFastPath);
  paths.push_back(kCarefulPath);
  return paths;
}

// Idle lanes are not free. If narrow vectors hold all the problems at once, they take two thirds of the time.
Width width_for(const Job& job, Path first, double work, Count most_threads) {
  int lanes = kernels_for(job.shape, first, kNarrow).lanes;
  return job.models * job.repeats <= lanes * threads_for(work / lanes, most_threads) ? kNarrow : kWidest;
}

// Sets the job's slices.
Schedule schedule_solve(Job& job, Count most_threads) {
  const Shape& s = job.shape;
  Count problems = job.models * job.repeats;
  double per_problem = 50 + 5.0 * s.n * (s.m + s.n), per_model = 600 + 1.0 * s.n * s.n * (s.m + s.n);
  if (s.has(kProjection)) per_problem = 50 + (4.0 + s.prior_cols) * (s.m + s.n), per_model = 0;
  if (s.has_dense_noise()) per_problem += 1.0 * s.m * s.m, per_model += 1.0 * s.m * s.m * (s.m / 6 + s.n);
  double work = (problems * per_problem + job.models * per_model) * (s.is_reverse() ? 4 : 1);

  Width width = problems > 1 ? width_for(job, kFastPath, work, most_threads) : kOneLane;
  std::vector<Stage> stages;
  for (Path path : paths_for(s)) stages.push_back({path, &kernels_for(s, path, width)});
  int lanes = kernels_for(s, kFastPath, width).lanes;
  Count threads = threads_for(work / lanes, most_threads);
  slice(job, lanes * (threads == 1 ? 1 : 4 * threads), lanes);
  // In the products, all the lanes of a group have one model.
  if (s.has(kProjection)) job.slices = divide_up(job.slices, lanes) * lanes;
  if (job.slices % lanes == 0) job.abreast = lanes;  // so that each group reads on where it left off
  return {std::move(stages), threads, lanes};
}

// More series to a lane would save little on their covariances, and would not fit the cache.
constexpr Count kMaxBundle = 64;

Schedule schedule_series(Job& job, Count most_threads) {
  Shape& s = job.shape;
  Count count = job.models * job.repeats;
  double work = 1.0 * s.steps * (s.n + s.m + 8) * s.n * (job.models * s.n + count) * (s.goes_back() ? 4 : 1);
  // One lane fills its vectors from a matrix's columns, which pays if they are long and the models are few. A series
  // that shares its model adds only its means, which cost far less.
  bool vector = job.models + (count - job.models) / 6 > s.n / 8 && has_vectors();
  Width width = vector ? width_for(job, kSeriesPath, work, most_threads) : kOneLane;
  std::vector<Stage> stages = {{kSeriesPath, &kernels_for(s, kSeriesPath, width)}};
  if (vector && s.stored_single) stages.push_back({kWideSeriesPath, &kernels_for(s, kWideSeriesPath, width)});
  int lanes = stages[0].kernels->lanes;

  Count threads = threads_for(work / lanes, most_threads);
  // Each model's series are split into bundles, until those fill whole groups of lanes for every thread.
  Count at_once = lanes * threads, bundles = job.models * divide_up(job.repeats, kMaxBundle);
  Count items = divide_up(bundles, at_once) * at_once;
  job.slices = job.abreast = std::min(items / job.models, job.repeats);
  s.bundle = job.bundle();
  return {std::move(stages), threads, lanes};
}

// Each problem fills the vectors by itself.
Schedule schedule_row_products(const Job& job, Count most_threads) {
  const Kernels& kernels = kernels_for(job.shape, kRoutinePath, kWidest);
  double work = 1.0 * job.bytes[kProjection] / sizeof(float) * divide_up(job.shape.m, kernels.lanes);
  return {{{kRoutinePath, &kernels}}, threads_for(work, most_threads), 1};
}

Schedule schedule(Job& job, Count most_threads) {
  if (job.shape.is_row_product()) return schedule_row_products(job, most_threads);
  return job.shape.is_series() ? schedule_series(job, most_threads) : schedule_solve(job, most_threads);
}

bool has_work(const Job& job) {
  if (!job.shape.has(kEarlierStatus)) return job.models * job.repeats > 0;
  const int* status = reinterpret_cast<const int*>(job.arrays[kStatus].data);
  return std::any_of(status, status + job.models * job.repeats, [](int code) { return code < 0; });
}

ffi::Future run(ffi::ThreadPool pool, Fields fields, ffi::RemainingArgs args, ffi::RemainingRets results) {
  Job job = read_job(fields, args, results);
  if (!has_work(job)) return ready();
  advise_huge_pages(results);
  Schedule chosen = schedule(job, pool.num_threads());
  return spread(pool, job, std::move(chosen));
}

}  // namespace

JMMSE_EXPORT XLA_FFI_Error* jmmse_cpu(XLA_FFI_CallFrame*);
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jmmse_cpu, run, ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<Fields>("fields").RemainingArgs().RemainingRets());

// The same on this thread, for the check of a GPU's kernel: that process may have no CPU back end. Returns whether
// there was memory enough.
JMMSE_EXPORT bool jmmse_cpu_directly(const int64_t* fields, int count, const Buffer* buffers) {
  Job job = read_job(Fields(fields, count), [&](size_t i) { return buffers[i]; });
  Schedule chosen = schedule(job, 1);
  return Queue(job, chosen.stages).solve(0, job.items()).success();
}

// The Reals that a GPU needs for one problem, beside those of a solve that it keeps in registers.
JMMSE_EXPORT int64_t jmmse_gpu_workspace(const int64_t* fields, int count, Path path) {
  Shape shape = read_shape(Fields(fields, count));
  const Kernels& kernels = kernels_for(shape, path, kWidest);
  int real_bytes = is_retry(path) || !shape.stored_single ? sizeof(double) : sizeof(float);
  return kernels.workspace(shape, path, true) / kernels.lanes / real_bytes;
}

}  // namespace jmmse
