// The builds of the kernels, and the choice among those that this processor can run.
#include <atomic>
#include <string_view>

#include "../call.h"
#include "kernels.h"

namespace jmmse {

#define JMMSE_DECLARE_SOLVE(name) extern const Kernels name##_32_0, name##_32_1, name##_64_0, name##_64_1
#define JMMSE_DECLARE(name) JMMSE_DECLARE_SOLVE(name), series_##name##_32, series_##name##_64, series_##name##_one
JMMSE_DECLARE_SOLVE(scalar);
JMMSE_DECLARE(baseline);
#ifdef JMMSE_AVX
JMMSE_DECLARE(avx2);
#endif
#ifdef JMMSE_AVX512
JMMSE_DECLARE(avx512);
#endif

namespace {

struct InstructionSet {
  const char* name;
  Width width;
  bool supported;
  const Kernels* solve[2][2];  // single or double, then real or complex
  const Kernels* series[2];
  const Kernels* one_series;
};

// clang-format off
#define JMMSE_BUILDS(solve, series) \
  {{&solve##_32_0, &solve##_32_1}, {&solve##_64_0, &solve##_64_1}}, \
  {&series_##series##_32, &series_##series##_64}, &series_##series##_one
// clang-format on

// Narrowest first.
const InstructionSet kInstructionSets[] = {
    {"scalar", kOneLane, true, JMMSE_BUILDS(scalar, baseline)},
    {"baseline", kNarrow, true, JMMSE_BUILDS(baseline, baseline)},
#ifdef JMMSE_AVX
    {"avx2", kNarrow, __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"), JMMSE_BUILDS(avx2, avx2)},
#endif
#ifdef JMMSE_AVX512
    {"avx512", kWidest,
     __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512bw"),
     JMMSE_BUILDS(avx512, avx512)},
#endif
};

std::atomic<const InstructionSet*> pinned = nullptr;

const InstructionSet& best_set(Width at_most) {
  if (const InstructionSet* set = pinned) return *set;
  const InstructionSet* best = kInstructionSets;
  for (const InstructionSet& set : kInstructionSets) best = set.supported && set.width <= at_most ? &set : best;
  return *best;
}

}  // namespace

const Kernels& kernels_for(const Shape& shape, Path path, Width width) {
  bool is_double = is_retry(path) || !shape.stored_single;
  if (shape.is_series()) return width == kOneLane ? *best_set(kWidest).one_series : *best_set(width).series[is_double];
  return *(width == kOneLane ? kInstructionSets[0] : best_set(width)).solve[is_double][shape.is_complex];
}

bool has_vectors() { return best_set(kWidest).width != kOneLane; }

// Uses only the named instruction set from now on, if this processor has it. Null ends that. For tests and benchmarks.
JMMSE_EXPORT bool jmmse_use_instruction_set(const char* name) {
  if (!name) return pinned = nullptr, true;
  for (const InstructionSet& set : kInstructionSets) {
    if (set.supported && std::string_view(name) == set.name) return pinned = &set, true;
  }
  return false;
}

}  // namespace jmmse
