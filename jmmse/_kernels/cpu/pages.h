// Huge pages for large results.
#pragma once

#include <sys/mman.h>

#include <cstdint>

#include "xla/ffi/api/ffi.h"

namespace jmmse {

// A large result is usually fresh memory, and faulting it in page by page takes longer than computing it. NumPy gives
// Linux the same advice for its own arrays.
inline void advise_huge_pages([[maybe_unused]] xla::ffi::RemainingRets results) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 1 << 21;
  for (size_t i = 0; i < results.size(); ++i) {
    xla::ffi::AnyBuffer result = **results.get<xla::ffi::AnyBuffer>(i);
    uintptr_t start = reinterpret_cast<uintptr_t>(result.untyped_data());
    uintptr_t first = (start + kHugePage - 1) / kHugePage, last = (start + result.size_bytes()) / kHugePage;
    if (first < last) madvise(reinterpret_cast<void*>(first * kHugePage), (last - first) * kHugePage, MADV_HUGEPAGE);
  }
#endif
}

}  // namespace jmmse
