cmake_minimum_required(VERSION 3.18)
project(jmmse LANGUAGES NONE)

# Without a suitable compiler the package still installs, and runs on plain JAX.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler was found: jmmse is being built without its native kernel.")
  return()
endif()
enable_language(CXX)
include(CheckCXXSourceCompiles)
check_cxx_source_compiles("
  typedef float Pair __attribute__((vector_size(8)));
  int main() { Pair a = {0, 1}; return __builtin_shufflevector(a, a, 0, 2)[0]; }" JMMSE_HAS_VECTORS)
if(NOT JMMSE_HAS_VECTORS)
  message(WARNING "The native kernel needs GCC 12 or later, or Clang: jmmse is being built without it.")
  return()
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
add_compile_options(-Wall -Wextra -Wno-psabi -fno-math-errno -ffp-contract=fast -ftree-vectorize)
# A call to memset costs more than the few stores that it would replace.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-fno-tree-loop-distribute-patterns>)

option(JMMSE_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
if(JMMSE_SANITIZE)
  add_compile_options(-O0 -DJMMSE_QUICK_BUILD -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

# The headers must be those of the oldest supported jaxlib, which pyproject.toml pins for the build:
# a library built on newer ones stops an older JAX from starting.
if(NOT JMMSE_XLA_INCLUDE)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
    OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE)
  set(JMMSE_XLA_INCLUDE ${jaxlib}/include)
endif()

add_library(jmmse MODULE cpu/driver.cc cpu/instruction_sets.cc cuda/driver.cc)
target_include_directories(jmmse SYSTEM PRIVATE ${JMMSE_XLA_INCLUDE})
target_link_libraries(jmmse PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(jmmse PROPERTIES SUFFIX .so)

set(JMMSE_TUNED "." CACHE STRING "Kernels whose names do not match this are built in a quarter of the time, and run slower")

# The algorithm, once for each number type. `vector_bits` is 0 for a single lane.
function(add_kernels name vector_bits)
  foreach(bits 32 64)
    set(lanes 1)
    if(vector_bits)
      math(EXPR lanes "${vector_bits} / ${bits}")
    endif()
    foreach(complex 0 1)
      set(target ${name}_${bits}_${complex})
      add_library(${target} OBJECT cpu/kernels.cc)
      target_compile_definitions(${target} PRIVATE
        JMMSE_KERNELS=${target} JMMSE_BITS=${bits} JMMSE_COMPLEX=${complex} JMMSE_LANES=${lanes})
      target_compile_options(${target} PRIVATE ${ARGN})
      if(NOT target MATCHES "${JMMSE_TUNED}")
        target_compile_definitions(${target} PRIVATE JMMSE_QUICK_BUILD)
      elseif(name IN_LIST unrolled AND bits EQUAL 32 AND NOT complex)
        target_compile_definitions(${target} PRIVATE JMMSE_UNROLLED_SIZES=8)
        target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fpeel-loops>)
      endif()
      target_link_libraries(jmmse PRIVATE ${target})
    endforeach()
  endforeach()
  if(vector_bits)
    add_series_kernels(${name} ${vector_bits} ${ARGN})
  endif()
endfunction()

# The Kalman filter and the smoother: in lanes of either precision, and in one lane of double precision.
function(add_series_kernels name vector_bits)
  foreach(kind 32 64 one)
    set(target series_${name}_${kind})
    set(bits 64)
    set(lanes 1)
    if(NOT kind STREQUAL one)
      set(bits ${kind})
      math(EXPR lanes "${vector_bits} / ${bits}")
    endif()
    add_library(${target} OBJECT series/cpu/kernels.cc)
    set(sizes 0)
    if(NOT target MATCHES "${JMMSE_TUNED}")
      target_compile_definitions(${target} PRIVATE JMMSE_QUICK_BUILD)
    elseif(name IN_LIST unrolled AND NOT kind STREQUAL one)
      set(sizes 4)
    endif()
    target_compile_definitions(${target} PRIVATE
      JMMSE_KERNELS=${target} JMMSE_BITS=${bits} JMMSE_LANES=${lanes} JMMSE_UNROLLED_SIZES=${sizes})
    target_compile_options(${target} PRIVATE ${ARGN} -fno-trapping-math
      "$<$<CXX_COMPILER_ID:GNU>:-fpeel-loops;--param=max-completely-peeled-insns=1500>")
    target_link_libraries(jmmse PRIVATE ${target})
  endforeach()
endfunction()

add_kernels(scalar 0)
if(JMMSE_SANITIZE)
  add_kernels(baseline 512)  # the widest lanes, which the compiler spells out for any processor
elseif(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(unrolled baseline)
  add_kernels(baseline 128)
else()
  set(unrolled avx2 avx512)
  target_compile_definitions(jmmse PRIVATE JMMSE_AVX)
  # jaxlib itself needs more than SSE4.2. Few processors lack AVX2, so this kernel is not worth a long build.
  add_kernels(baseline 128 -msse4.2 -DJMMSE_QUICK_BUILD)
  add_kernels(avx2 256 -mavx2 -mfma)
  # These are over a third of the build, so by default only a machine that can run them builds them.
  set(host_flags "")
  if(EXISTS /proc/cpuinfo)
    file(STRINGS /proc/cpuinfo host_flags REGEX "avx512bw" LIMIT_COUNT 1)
  endif()
  string(COMPARE NOTEQUAL "${host_flags}" "" host_has_avx512)
  option(JMMSE_AVX512 "Build the AVX-512 kernels" ${host_has_avx512})
  if(JMMSE_AVX512)
    target_compile_definitions(jmmse PRIVATE JMMSE_AVX512)
    add_kernels(avx512 512 -mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma -mprefer-vector-width=512)
    # GCC 12 crashes in that pass, which has nothing to add to lanes that are vectors already.
    target_compile_options(series_avx512_32 PRIVATE -fno-tree-slp-vectorize)
    target_compile_options(series_avx512_64 PRIVATE -fno-tree-slp-vectorize)
  endif()
endif()

install(TARGETS jmmse LIBRARY DESTINATION jmmse/_kernels)
