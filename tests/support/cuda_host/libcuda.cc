// Stands in for the CUDA driver. It is built on the driver's own header, against which it checks
// the launcher's declarations, and it refuses the calls that the driver's documentation rules out.
#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <type_traits>
#include <utility>

#include "cuda/driver_api.h"
#include "warp.h"

namespace jmmse::cuda {
#define JMMSE_SAME_TYPE(name, parameters) static_assert(std::is_same_v<decltype(&::name), decltype(Driver::name)>);
JMMSE_DRIVER_FUNCTIONS(JMMSE_SAME_TYPE)
static_assert(kSuccess == CUDA_SUCCESS && kMaxDynamicSharedBytes == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
static_assert(sizeof(CUresult) == sizeof(unsigned) && sizeof(CUfunction_attribute) == sizeof(unsigned));
static_assert(sizeof(Job) <= 4096, "the limit on a kernel's parameters");
}  // namespace jmmse::cuda

struct CUctx_st {};

// The "cubin" is the path of a library that holds the kernel, compiled for the host.
struct CUfunc_st {
  CUcontext context;
  emulator::Kernel* kernel;
  int max_shared_bytes = 48 * 1024;
  bool has_run = false;
};

static CUctx_st contexts[4];
static thread_local CUcontext current;
static thread_local const char* fault;

// For the tests to set and read.
extern "C" {
char failing_call[64];
int device, modules_loaded, contexts_pushed, launches;
int most_steps;           // that an item has taken through a shared model's data
int late_first_launches;  // with work to do: the real driver would grow a stack while the program runs
int most_turns;           // that a warp has taken to look through its share of the items, 32 at a time
}

#define REQUIRE(condition) \
  if (!(condition) || !strcmp(failing_call, __func__)) return CUDA_ERROR_INVALID_VALUE

CUresult cuGetErrorString(CUresult result, const char** text) {
  *text = result == CUDA_ERROR_LAUNCH_FAILED ? fault : "invalid argument";
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream, CUcontext* context) {
  REQUIRE(context);
  *context = &contexts[device];
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  REQUIRE(context);
  current = context, ++contexts_pushed;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  *context = current, current = nullptr, --contexts_pushed;
  REQUIRE(*context);
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  REQUIRE(current);
  void* library = dlopen(static_cast<const char*>(image), RTLD_NOW);
  REQUIRE(library);
  auto* f = new CUfunc_st{current, reinterpret_cast<emulator::Kernel*>(dlsym(library, "solve"))};
  *module = reinterpret_cast<CUmodule>(f), ++modules_loaded;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  REQUIRE(!strcmp(name, "solve"));
  *function = reinterpret_cast<CUfunction>(module);
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= 99 * 1024);
  function->max_shared_bytes = value;
  return CUDA_SUCCESS;
}

CUresult cuMemsetD32Async(CUdeviceptr words, unsigned value, size_t count, CUstream) {
  REQUIRE(current && words % 4 == 0);
  std::fill_n(reinterpret_cast<unsigned*>(words), count, value);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction f, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream, void** parameters,
                        void** extra) {
  REQUIRE(f->context == current && parameters && !extra && int(shared_bytes) <= f->max_shared_bytes);
  REQUIRE(grid_x >= 1 && grid_x < 1u << 31 && grid_y * grid_z * block_y * block_z == 1 && block_x == 32);
  static std::mutex one_at_a_time;
  std::lock_guard<std::mutex> lock(one_at_a_time);
  auto* job = static_cast<const jmmse::Job*>(parameters[0]);
  ++launches;
  late_first_launches += !std::exchange(f->has_run, true) && job->items() > 0;
  most_steps = std::max<int>(most_steps, job->bundle());
  most_turns = std::max<int>(most_turns, (job->items() + grid_x * 32 - 1) / (grid_x * 32));
  fault = emulator::run_grid(f->kernel, job, grid_x, shared_bytes);
  return fault ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS;
}
