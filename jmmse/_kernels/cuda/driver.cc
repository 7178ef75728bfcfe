// The GPU's FFI handlers: one loads the kernels that cuda.py compiled, and one launches them on XLA's stream.
#include <dlfcn.h>

#include <atomic>
#include <limits>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "../call.h"
#include "../cpu/kernels.h"
#include "driver_api.h"

namespace jmmse::cuda {
namespace {

constexpr int kWarp = 32;
// Enough warps to fill any card. Those of a later path share out the whole batch.
constexpr Count kBusyWarps = 8192;
// The later paths run fewer warps than need more global memory than this.
constexpr Count kScratchBytes = 64 << 20;

Driver open_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) throw std::runtime_error(dlerror());
  Driver driver;
#define JMMSE_LOOK_UP(name, parameters)                                         \
  driver.name = reinterpret_cast<decltype(driver.name)>(dlsym(library, #name)); \
  if (!driver.name) throw std::runtime_error("the CUDA driver has no " #name);
  JMMSE_DRIVER_FUNCTIONS(JMMSE_LOOK_UP)
  return driver;
}

const Driver& driver() {
  static const Driver opened = open_driver();
  return opened;
}

void check(Result result, const char* name) {
  if (result == kSuccess) return;
  const char* text = nullptr;
  if (driver().cuGetErrorString(result, &text) != kSuccess) text = "unknown error";
  throw std::runtime_error(std::string(name) + " failed: " + text);
}

#define JMMSE_CALL(name, ...) check(driver().name(__VA_ARGS__), #name)

// Runs `work(context)` with the stream's context current.
template <class Work>
ffi::Error in_context_of(CUstream_st* stream, Work work) try {
  CUctx_st *context, *popped;
  JMMSE_CALL(cuStreamGetCtx, stream, &context);
  JMMSE_CALL(cuCtxPushCurrent_v2, context);
  try {
    work(context);
  } catch (...) {
    JMMSE_CALL(cuCtxPopCurrent_v2, &popped);
    throw;
  }
  JMMSE_CALL(cuCtxPopCurrent_v2, &popped);
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return ffi::Error::Internal(std::string("jmmse: ") + error.what());
}

// The Reals of workspace for one problem.
Count team_memory(Fields fields, Path path, int team) {
  Shape shape = read_shape(fields);
  shape.team = team;
  int bits = is_retry(path) ? 64 : fields[kBits];
  bool in_registers = team == 1 && path == kFastPath;
  Count reals = kernels_for(bits, fields[kComplex], false).workspace(shape, path, in_registers) / (bits / 8);
  // Teams start `team` banks of shared memory apart, so that their threads' rows fall in different ones.
  int period = std::min(2 * team, kWarp);
  return reals + (period + team - reals % period) % period;
}

Count warp_bytes(Fields fields, Path path, int team) {
  return team_memory(fields, path, team) * (kWarp / team) * (is_retry(path) ? 8 : fields[kBits] / 8);
}

struct Kernel {
  Path path;
  int team;                        // threads for each problem
  std::string_view digest, image;  // a cubin or PTX, and the hash that names it
  Count team_memory, warp_bytes;

  // A first path works in shared memory, with a warp for every few items. The later ones work in the scratch memory.
  int shared_bytes() const { return is_retry(path) ? 0 : warp_bytes; }

  Count warps(const Job& job, Count busy_warps) const {
    Count for_all = (job.items() * team + kWarp - 1) / kWarp;
    if (!is_retry(path)) return for_all;
    return std::min({for_all, busy_warps, std::max<Count>(1, kScratchBytes / warp_bytes)});
  }
};

// `launches` has the path, the team and the length in `code` of each kernel, in order. Its code is a digest, then
// the image.
std::vector<Kernel> read_kernels(Fields fields, Fields launches, std::string_view code) {
  constexpr int kDigestBytes = 32;
  std::vector<Kernel> kernels;
  for (size_t i = 0; i < launches.size(); i += 3) {
    Path path = Path(launches[i]);
    int team = launches[i + 1], length = launches[i + 2];
    kernels.push_back({path, team, code.substr(0, kDigestBytes), code.substr(kDigestBytes, length - kDigestBytes),
                       team_memory(fields, path, team), warp_bytes(fields, path, team)});
    code.remove_prefix(length);
  }
  return kernels;
}

// A module belongs to a context, and so to one device. Each has a lock of its own: loading waits for the device,
// which may be waiting in a collective for another that has yet to load.
struct Module {
  std::mutex loading;
  std::atomic<CUfunc_st*> function = nullptr;
};

Module& module_for(CUctx_st* context, const Kernel& kernel) {
  static std::mutex mutex;
  static std::map<std::pair<CUctx_st*, std::string>, Module> modules;
  std::lock_guard<std::mutex> lock(mutex);
  return modules[{context, std::string(kernel.digest)}];
}

void load(CUctx_st* context, const Kernel& kernel) {
  Module& module = module_for(context, kernel);
  std::lock_guard<std::mutex> lock(module.loading);
  if (module.function) return;
  CUmod_st* loaded;
  CUfunc_st* function;
  JMMSE_CALL(cuModuleLoadData, &loaded, std::string(kernel.image).c_str());  // the copy is aligned, and ends in 0
  JMMSE_CALL(cuModuleGetFunction, &function, loaded, "solve");               // which completes a lazy load
  JMMSE_CALL(cuFuncSetAttribute, function, kMaxDynamicSharedBytes, kernel.shared_bytes());
  module.function = function;
}

void launch(CUctx_st* context, CUstream_st* stream, const Kernel& kernel, Count warps, Job job) {
  CUfunc_st* function = module_for(context, kernel).function;
  if (!function) throw std::runtime_error("XLA ran the kernel without initialising it");
  if (warps > INT32_MAX) throw std::runtime_error("the batch has too many problems for one launch");
  job.shape.team = kernel.team;
  job.team_memory = kernel.team_memory;
  void* parameters[] = {&job};
  JMMSE_CALL(cuLaunchKernel, function, warps, 1, 1, kWarp, 1, 1, kernel.shared_bytes(), stream, parameters, nullptr);
}

// `allocate(bytes)` gives memory on the device that lasts until the kernels have run, or null.
template <class Allocate>
ffi::Error run(CUstream_st* stream, Job job, const std::vector<Kernel>& kernels, Count busy_warps, Allocate allocate) {
  Count problems = job.models * job.repeats, scratch_bytes = 0;
  if (problems == 0) return ffi::Error::Success();
  int teams = kWarp / kernels[0].team;
  slice(job, busy_warps * teams, teams);
  for (const Kernel& kernel : kernels) {
    if (is_retry(kernel.path))
      scratch_bytes = std::max(scratch_bytes, kernel.warps(job, busy_warps) * kernel.warp_bytes);
  }
  job.scratch = static_cast<char*>(allocate(scratch_bytes));
  if (!job.scratch) return {ffi::ErrorCode::kResourceExhausted, "jmmse: out of memory for the kernel's workspace"};
  return in_context_of(stream, [&](CUctx_st* context) {
    if (is_retry(kernels[0].path)) {  // the problems are too large for a first path, so all of them are pending
      auto progress = reinterpret_cast<DevicePointer>(job.arrays[job.shape.progress()].data);
      JMMSE_CALL(cuMemsetD32Async, progress, unsigned(kPendingModel), problems, stream);
    }
    for (const Kernel& kernel : kernels) launch(context, stream, kernel, kernel.warps(job, busy_warps), job);
  });
}

// XLA calls this before a device starts the program, and so before any collective of it can keep the device busy.
ffi::Error initialize(CUstream_st* stream, Fields fields, Fields launches, std::string_view code, ffi::RemainingArgs,
                      ffi::RemainingRets) {
  return in_context_of(stream, [&](CUctx_st* context) {
    for (const Kernel& kernel : read_kernels(fields, launches, code)) load(context, kernel);
  });
}

ffi::Error solve(CUstream_st* stream, ffi::ScratchAllocator scratch, Fields fields, Fields launches,
                 std::string_view code, ffi::RemainingArgs args, ffi::RemainingRets results) {
  return run(stream, read_job(fields, args, results), read_kernels(fields, launches, code), kBusyWarps,
             [&](Count bytes) { return scratch.Allocate(bytes, alignof(double)).value_or(nullptr); });
}

// Both stages behind a CPU call, for tests that stand in for the driver and the GPU. Their card is so small that a
// small batch takes several turns.
ffi::Error solve_on_host(Fields fields, Fields launches, std::string_view code, ffi::RemainingArgs args,
                         ffi::RemainingRets results) {
  constexpr Count kHostWarps = 3;
  if (ffi::Error error = initialize(nullptr, fields, launches, code, args, results); error.failure()) return error;
  std::vector<double> scratch;
  return run(nullptr, read_job(fields, args, results), read_kernels(fields, launches, code), kHostWarps,
             [&](Count bytes) {
               scratch.assign(bytes / sizeof(double), std::numeric_limits<double>::quiet_NaN());
               return static_cast<void*>(scratch.data());
             });
}

template <class Binding>
auto with_arguments(Binding binding) {
  return std::move(binding)
      .template Attr<Fields>("fields")
      .template Attr<Fields>("launches")
      .template Attr<std::string_view>("code")
      .RemainingArgs()
      .RemainingRets();
}

using Stream = ffi::PlatformStream<CUstream_st*>;

}  // namespace

JMMSE_EXPORT XLA_FFI_Error* jmmse_cuda_initialize(XLA_FFI_CallFrame*);
XLA_FFI_DEFINE_HANDLER_SYMBOL(jmmse_cuda_initialize, initialize,
                              with_arguments(ffi::Ffi::BindInitialize().Ctx<Stream>()));

JMMSE_EXPORT XLA_FFI_Error* jmmse_cuda(XLA_FFI_CallFrame*);
XLA_FFI_DEFINE_HANDLER_SYMBOL(jmmse_cuda, solve,
                              with_arguments(ffi::Ffi::Bind().Ctx<Stream>().Ctx<ffi::ScratchAllocator>()));

JMMSE_EXPORT XLA_FFI_Error* jmmse_cuda_on_host(XLA_FFI_CallFrame*);
XLA_FFI_DEFINE_HANDLER_SYMBOL(jmmse_cuda_on_host, solve_on_host, with_arguments(ffi::Ffi::Bind()));

JMMSE_EXPORT int64_t jmmse_team_memory(const int32_t* fields, int count, int path, int team) {
  return team_memory(Fields(fields, count), Path(path), team);
}

}  // namespace jmmse::cuda
