// The part of the CUDA driver that the launcher uses. It is looked up at run time, so building
// needs no toolkit. A test checks these declarations against cuda.h.
#pragma once

#include <cstddef>

struct CUctx_st;
struct CUmod_st;
struct CUfunc_st;
struct CUstream_st;

namespace jmmse::cuda {

#ifdef CUDA_VERSION
using Result = CUresult;
using FunctionAttribute = CUfunction_attribute;
#else
enum Result : unsigned {};
enum FunctionAttribute : unsigned {};
#endif

using DevicePointer = unsigned long long;

constexpr int kSuccess = 0;
constexpr auto kMaxDynamicSharedBytes = FunctionAttribute(8);

// name, parameters
#define JMMSE_DRIVER_FUNCTIONS(X)                                      \
  X(cuGetErrorString, (Result, const char**))                          \
  X(cuStreamGetCtx, (CUstream_st*, CUctx_st**))                        \
  X(cuCtxPushCurrent_v2, (CUctx_st*))                                  \
  X(cuCtxPopCurrent_v2, (CUctx_st**))                                  \
  X(cuModuleLoadData, (CUmod_st**, const void*))                       \
  X(cuModuleGetFunction, (CUfunc_st**, CUmod_st*, const char*))        \
  X(cuFuncSetAttribute, (CUfunc_st*, FunctionAttribute, int))          \
  X(cuMemsetD32Async, (DevicePointer, unsigned, size_t, CUstream_st*)) \
  X(cuLaunchKernel,                                                    \
    (CUfunc_st*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, CUstream_st*, void**, void**))

struct Driver {
#define JMMSE_MEMBER(name, parameters) Result(*name) parameters;
  JMMSE_DRIVER_FUNCTIONS(JMMSE_MEMBER)
#undef JMMSE_MEMBER
};

}  // namespace jmmse::cuda
