// The GPU's FFI handlers: one loads the kernels that cuda.py compiled, and one launches them on XLA's stream.
#include <dlfcn.h>

#include <atomic>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "../call.h"
#include "driver_api.h"

namespace jmmse::cuda {
namespace {

constexpr int kWarp = 32;
// Enough warps to fill any card. Those that work in the scratch memory share out the whole batch.
constexpr Count kBusyWarps = 8192;
// Fewer warps run than would need more scratch memory than this. The solve's retries seldom have work. A series always
// has, and its checkpoints grow with its length, so it may also take as much as y does.
constexpr Count kScratchBytes = 64 << 20, kSeriesScratchBytes = 256 << 20;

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

struct Kernel {
  Path path;
  int team;                        // threads for each problem
  Count team_bytes;                // of shared or global memory for each
  std::string_view digest, image;  // a cubin or PTX, and the hash that names it

  // A first path of the solve works in shared memory, with a warp for every few items. The others work in the scratch
  // memory, and each of their warps takes as many items in turn as it must.
  bool uses_scratch() const { return path != kFastPath && path != kFastReversePath; }
  int teams() const { return kWarp / team; }
  int shared_bytes() const { return uses_scratch() ? 0 : teams() * team_bytes; }

  Count warps(const Job& job, Count busy_warps) const {
    Count for_all = divide_up(job.items(), teams());
    if (!uses_scratch()) return for_all;
    Count allowed = job.shape.is_series() ? std::max(kSeriesScratchBytes, job.bytes[kY]) : kScratchBytes;
    return std::min({for_all, busy_warps, std::max<Count>(1, allowed / std::max<Count>(1, teams() * team_bytes))});
  }

  // A thread with no series stays idle, while a team with no problem repeats another's.
  Count scratch_bytes(const Job& job, Count busy_warps) const {
    Count in_a_warp = job.shape.is_series() ? std::min<Count>(teams(), job.items()) : teams();
    return uses_scratch() ? warps(job, busy_warps) * in_a_warp * team_bytes : 0;
  }
};

// `launches` has the path, the team, its bytes and the length in `code` of each kernel, in order. Its code is a digest,
// then the image.
std::vector<Kernel> read_kernels(Fields launches, std::string_view code) {
  constexpr int kDigestBytes = 32;
  std::vector<Kernel> kernels;
  for (size_t i = 0; i < launches.size(); i += 4) {
    Count length = launches[i + 3];
    kernels.push_back({Path(launches[i]), int(launches[i + 1]), launches[i + 2], code.substr(0, kDigestBytes),
                       code.substr(kDigestBytes, length - kDigestBytes)});
    code.remove_prefix(length);
  }
  return kernels;
}

void launch(CUfunc_st* function, CUstream_st* stream, const Kernel& kernel, Count warps, Job job) {
  if (!function) throw std::runtime_error("XLA ran the kernel without initialising it");
  if (warps > INT32_MAX) throw std::runtime_error("the batch has too many problems for one launch");
  job.shape.team = kernel.team;
  job.team_bytes = kernel.team_bytes;
  void* parameters[] = {&job};
  JMMSE_CALL(cuLaunchKernel, function, warps, 1, 1, kWarp, 1, 1, kernel.shared_bytes(), stream, parameters, nullptr);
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

void load(CUctx_st* context, CUstream_st* stream, const Kernel& kernel) {
  Module& module = module_for(context, kernel);
  std::lock_guard<std::mutex> lock(module.loading);
  if (module.function) return;
  CUmod_st* loaded;
  CUfunc_st* function;
  JMMSE_CALL(cuModuleLoadData, &loaded, std::string(kernel.image).c_str());  // the copy is aligned, and ends in 0
  JMMSE_CALL(cuModuleGetFunction, &function, loaded, "solve");               // which completes a lazy load
  JMMSE_CALL(cuFuncSetAttribute, function, kMaxDynamicSharedBytes, kernel.shared_bytes());
  // At a kernel's first launch the driver grows the local memory for its stack, which waits for the device as loading
  // does. So that launch is here, on no problems.
  launch(function, stream, kernel, 1, Job{});
  module.function = function;
}

// `allocate(bytes)` gives memory on the device that lasts until the kernels have run, or null.
template <class Allocate>
ffi::Error run(CUstream_st* stream, Job job, const std::vector<Kernel>& kernels, Count busy_warps, Allocate allocate) {
  Count problems = job.models * job.repeats, scratch_bytes = sizeof(double);  // an empty allocation may be null
  if (problems == 0) return ffi::Error::Success();
  int teams = kernels[0].teams();
  slice(job, job.shape.is_series() ? problems : busy_warps * teams, teams);
  for (const Kernel& kernel : kernels) scratch_bytes = std::max(scratch_bytes, kernel.scratch_bytes(job, busy_warps));
  job.scratch = static_cast<char*>(allocate(scratch_bytes));
  if (!job.scratch) return {ffi::ErrorCode::kResourceExhausted, "jmmse: out of memory for the kernel's workspace"};
  return in_context_of(stream, [&](CUctx_st* context) {
    // Problems that are too large for a first path are all pending.
    if (is_retry(kernels[0].path) && !job.shape.has(kEarlierStatus)) {
      auto progress = reinterpret_cast<DevicePointer>(job.arrays[job.shape.progress()].data);
      JMMSE_CALL(cuMemsetD32Async, progress, unsigned(kPendingModel), problems, stream);
    }
    for (const Kernel& kernel : kernels) {
      launch(module_for(context, kernel).function, stream, kernel, kernel.warps(job, busy_warps), job);
    }
  });
}

// XLA calls this before a device starts the program, and so before any collective of it can keep the device busy.
ffi::Error initialize(CUstream_st* stream, Fields, Fields launches, std::string_view code, ffi::RemainingArgs,
                      ffi::RemainingRets) {
  return in_context_of(stream, [&](CUctx_st* context) {
    for (const Kernel& kernel : read_kernels(launches, code)) load(context, stream, kernel);
  });
}

ffi::Error solve(CUstream_st* stream, ffi::ScratchAllocator scratch, Fields fields, Fields launches,
                 std::string_view code, ffi::RemainingArgs args, ffi::RemainingRets results) {
  return run(stream, read_job(fields, args, results), read_kernels(launches, code), kBusyWarps,
             [&](Count bytes) { return scratch.Allocate(bytes, alignof(double)).value_or(nullptr); });
}

// Both stages behind a CPU call, for tests that stand in for the driver and the GPU. Their card is so small that a
// small batch takes several turns.
ffi::Error solve_on_host(Fields fields, Fields launches, std::string_view code, ffi::RemainingArgs args,
                         ffi::RemainingRets results) {
  constexpr Count kHostWarps = 3;
  if (ffi::Error error = initialize(nullptr, fields, launches, code, args, results); error.failure()) return error;
  std::vector<char> scratch;
  return run(nullptr, read_job(fields, args, results), read_kernels(launches, code), kHostWarps, [&](Count bytes) {
    scratch.assign(bytes, char(0xff));  // NaN in either precision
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

}  // namespace jmmse::cuda
