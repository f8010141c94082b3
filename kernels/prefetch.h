#pragma once

#include <cstddef>
#include <cstdint>

namespace ferry {

inline constexpr int64_t kLineBytes = 64;
inline constexpr size_t kPrefetchedBytes = 2048;

// For a loop that reads `count` elements at each step. The processor's own prefetching stops at the
// end of each page, and shared memory has small ones. Any address will do.
template <typename T>
[[gnu::always_inline]] inline void PrefetchAhead(const T* next, size_t count) {
  for (size_t offset = 0; offset < count * sizeof(T); offset += kLineBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(  // NOLINT(performance-no-int-to-ptr)
        reinterpret_cast<uintptr_t>(next) + kPrefetchedBytes + offset));
  }
}

}  // namespace ferry
