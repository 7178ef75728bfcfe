// Stands in for the CUDA driver. It is built on the driver's own header, against which it checks
// the launcher's declarations, and it refuses the calls that the driver's documentation rules out.
#include <cuda.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <mutex>
#include <type_traits>

#include "cuda/driver_api.h"
#include "job.h"

namespace jmmse::cuda {
#define JMMSE_SAME_TYPE(name, parameters) static_assert(std::is_same_v<decltype(&::name), decltype(Driver::name)>);
JMMSE_DRIVER_FUNCTIONS(JMMSE_SAME_TYPE)
static_assert(kSuccess == CUDA_SUCCESS && kMaxDynamicSharedBytes == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
static_assert(sizeof(CUresult) == sizeof(unsigned) && sizeof(CUfunction_attribute) == sizeof(unsigned));
static_assert(sizeof(Job) <= 4096, "the limit on a kernel's parameters");
}  // namespace jmmse::cuda

struct CUctx_st {};

// The "cubin" is text: the sizes that a real one is compiled for, then the path of a host library.
struct CUfunc_st {
  CUcontext context;
  jmmse::Shape shape;
  int team_memory, max_shared_bytes = 48 * 1024;
  bool (*run_grid)(const jmmse::Shape*, int, const jmmse::Job*, unsigned, int);
};

static CUctx_st contexts[2];
static thread_local CUcontext current;

// For the tests to set and read.
extern "C" {
char failing_call[64];
int device, modules_loaded, contexts_pushed;
}

#define REQUIRE(condition) \
  if (!(condition) || !strcmp(failing_call, __func__)) return CUDA_ERROR_INVALID_VALUE

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "invalid argument";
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
  auto* f = new CUfunc_st{current};
  jmmse::Shape& s = f->shape;
  int prior_form, noise_form, flags[4];
  char path[4096];
  REQUIRE(16 == sscanf(static_cast<const char*>(image),
                       "Shape{%d,%d,%d,%d,%d,%d,Form(%d),Form(%d),%d,%d,%d,%d,%lld,%d} %d %4095[^\n]", &s.n, &s.m,
                       &s.prior_rows, &s.prior_cols, &s.noise_rows, &s.mapped_cols, &prior_form, &noise_form, flags,
                       flags + 1, flags + 2, flags + 3, &s.slots, &s.team, &f->team_memory, path));
  s.prior_form = jmmse::Form(prior_form), s.noise_form = jmmse::Form(noise_form);
  s.shared = flags[0], s.stored_single = flags[1], s.given_single = flags[2], s.only_evidence = flags[3];
  void* library = dlopen(path, RTLD_NOW | RTLD_DEEPBIND);
  REQUIRE(library);
  f->run_grid = reinterpret_cast<decltype(f->run_grid)>(dlsym(library, "run_grid"));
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

CUresult cuLaunchKernel(CUfunction f, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream, void** parameters,
                        void** extra) {
  REQUIRE(f->context == current && parameters && !extra && int(shared_bytes) <= f->max_shared_bytes);
  REQUIRE(grid_x >= 1 && grid_x < 1u << 31 && grid_y * grid_z * block_y * block_z == 1 && block_x == 32);
  static std::mutex one_at_a_time;
  std::lock_guard<std::mutex> lock(one_at_a_time);
  auto* job = static_cast<const jmmse::Job*>(parameters[0]);
  return f->run_grid(&f->shape, f->team_memory, job, grid_x, shared_bytes) ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_FAILED;
}
