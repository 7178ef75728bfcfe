// The GPU's FFI handler: loads the kernels that cuda.py compiled and launches them on XLA's stream.
#include <dlfcn.h>

#include <limits>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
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

// A module belongs to a context, and so to one device.
CUfunc_st* function_for(CUctx_st* context, int64_t key, Path path, std::string_view cubin, int shared_bytes) {
  static std::mutex mutex;
  static std::map<std::tuple<CUctx_st*, int64_t, Path>, CUfunc_st*> loaded;
  std::lock_guard<std::mutex> lock(mutex);
  if (auto found = loaded.find({context, key, path}); found != loaded.end()) return found->second;
  CUmod_st* module;
  CUfunc_st* function;
  JMMSE_CALL(cuModuleLoadData, &module, std::string(cubin).data());  // the copy is aligned
  JMMSE_CALL(cuModuleGetFunction, &function, module, "solve");
  JMMSE_CALL(cuFuncSetAttribute, function, kMaxDynamicSharedBytes, shared_bytes);
  return loaded[{context, key, path}] = function;
}

// One kernel: its code, the threads that share a problem, and a warp's workspace.
struct Kernel {
  Path path;
  std::string_view cubin;
  int team, warp_bytes;

  // A first path works in shared memory, with a warp for every few items. The later ones work in the scratch memory.
  int shared_bytes() const { return is_retry(path) ? 0 : warp_bytes; }

  Count warps(const Job& job) const {
    if (!is_retry(path)) return (job.items() * team + kWarp - 1) / kWarp;
    return std::min({(job.items() + kWarp - 1) / kWarp, kBusyWarps, std::max<Count>(1, kScratchBytes / warp_bytes)});
  }
};

void launch(CUctx_st* context, CUstream_st* stream, int64_t key, const Kernel& kernel, Job job) {
  CUfunc_st* function = function_for(context, key, kernel.path, kernel.cubin, kernel.shared_bytes());
  Count warps = kernel.warps(job);
  if (warps > INT32_MAX) throw std::runtime_error("the batch has too many problems for one launch");
  void* parameters[] = {&job};
  JMMSE_CALL(cuLaunchKernel, function, warps, 1, 1, kWarp, 1, 1, kernel.shared_bytes(), stream, parameters, nullptr);
}

// `launches` has the path, team, bytes for a warp and length in `cubins` of each kernel, in order.
std::vector<Kernel> read_kernels(Fields launches, std::string_view cubins) {
  std::vector<Kernel> kernels;
  for (size_t i = 0; i < launches.size(); i += 4) {
    kernels.push_back({Path(launches[i]), cubins.substr(0, launches[i + 3]), launches[i + 1], launches[i + 2]});
    cubins.remove_prefix(launches[i + 3]);
  }
  return kernels;
}

// `allocate(bytes)` gives memory on the device that lasts until the kernels have run, or null.
template <class Allocate>
ffi::Error run(CUstream_st* stream, Job job, int64_t key, const std::vector<Kernel>& kernels, Allocate allocate) try {
  if (job.models * job.repeats == 0) return ffi::Error::Success();
  int teams = kWarp / kernels[0].team;
  slice(job, kBusyWarps * teams, teams);
  Count scratch_bytes = 0;
  for (const Kernel& kernel : kernels) {
    if (is_retry(kernel.path)) scratch_bytes = std::max(scratch_bytes, kernel.warps(job) * kernel.warp_bytes);
  }
  job.scratch = static_cast<char*>(allocate(scratch_bytes));
  if (!job.scratch) throw std::runtime_error("out of memory for the kernel's workspace");
  CUctx_st* context;
  JMMSE_CALL(cuStreamGetCtx, stream, &context);
  JMMSE_CALL(cuCtxPushCurrent_v2, context);
  try {
    for (const Kernel& kernel : kernels) launch(context, stream, key, kernel, job);
  } catch (...) {
    JMMSE_CALL(cuCtxPopCurrent_v2, &context);
    throw;
  }
  JMMSE_CALL(cuCtxPopCurrent_v2, &context);
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return ffi::Error::Internal(std::string("jmmse: ") + error.what());
}

ffi::Error solve(CUstream_st* stream, ffi::ScratchAllocator scratch, Fields fields, int64_t key, Fields launches,
                 std::string_view cubins, ffi::RemainingArgs args, ffi::RemainingRets results) {
  return run(stream, read_job(fields, args, results), key, read_kernels(launches, cubins),
             [&](Count bytes) { return scratch.Allocate(bytes, alignof(double)).value_or(nullptr); });
}

// The same launcher behind a CPU call, for tests that stand in for the driver and the GPU.
ffi::Error solve_on_host(Fields fields, int64_t key, Fields launches, std::string_view cubins, ffi::RemainingArgs args,
                         ffi::RemainingRets results) {
  std::vector<double> scratch;
  return run(nullptr, read_job(fields, args, results), key, read_kernels(launches, cubins), [&](Count bytes) {
    scratch.assign(bytes / sizeof(double), std::numeric_limits<double>::quiet_NaN());
    return static_cast<void*>(scratch.data());
  });
}

template <class Binding>
auto with_arguments(Binding binding) {
  return std::move(binding)
      .template Attr<Fields>("fields")
      .template Attr<int64_t>("key")
      .template Attr<Fields>("launches")
      .template Attr<std::string_view>("cubins")
      .RemainingArgs()
      .RemainingRets();
}

}  // namespace

JMMSE_EXPORT XLA_FFI_Error* jmmse_cuda(XLA_FFI_CallFrame*);
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jmmse_cuda, solve,
    with_arguments(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<CUstream_st*>>().Ctx<ffi::ScratchAllocator>()));

JMMSE_EXPORT XLA_FFI_Error* jmmse_cuda_on_host(XLA_FFI_CallFrame*);
XLA_FFI_DEFINE_HANDLER_SYMBOL(jmmse_cuda_on_host, solve_on_host, with_arguments(ffi::Ffi::Bind()));

// The Reals of workspace that a path needs for one problem.
JMMSE_EXPORT int64_t jmmse_team_memory(const int32_t* data, int count, int path, int team) {
  Fields fields(data, count);
  Shape shape = read_shape(fields);
  shape.team = team;
  bool in_registers = team == 1 && path == kFastPath;
  int bits = is_retry(Path(path)) ? 64 : fields[kBits];
  return kernels_for(bits, fields[kComplex], false).workspace(shape, Path(path), in_registers) / (bits / 8);
}

}  // namespace jmmse::cuda
