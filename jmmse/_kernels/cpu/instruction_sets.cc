// The builds of the kernels, and the choice of the widest that this processor can run.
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
    {"scalar", true, JMMSE_BUILDS(scalar, baseline)},
    {"baseline", true, JMMSE_BUILDS(baseline, baseline)},
#ifdef JMMSE_AVX
    {"avx2", __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"), JMMSE_BUILDS(avx2, avx2)},
#endif
#ifdef JMMSE_AVX512
    {"avx512",
     __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512bw"),
     JMMSE_BUILDS(avx512, avx512)},
#endif
};

const InstructionSet* widest() {
  const InstructionSet* best = nullptr;
  for (const InstructionSet& set : kInstructionSets) best = set.supported ? &set : best;
  return best;
}

std::atomic<const InstructionSet*> chosen = widest();

}  // namespace

const Kernels& kernels_for(const Shape& shape, Path path, bool vector) {
  bool is_double = is_retry(path) || !shape.stored_single;
  const InstructionSet* set = chosen;
  if (shape.is_series()) return vector ? *set->series[is_double] : *set->one_series;
  return *(vector ? set : kInstructionSets)->solve[is_double][shape.is_complex];
}

bool has_vectors() { return chosen != kInstructionSets; }

// Uses the named instruction set from now on, if this processor has it. For tests and benchmarks.
JMMSE_EXPORT bool jmmse_use_instruction_set(const char* name) {
  for (const InstructionSet& set : kInstructionSets) {
    if (set.supported && std::string_view(name) == set.name) return chosen = &set, true;
  }
  return false;
}

}  // namespace jmmse
