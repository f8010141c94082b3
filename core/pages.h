#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>

namespace ferry {

// Takes the page faults of a writable range in one call, which is cheaper than one by one. A kernel
// older than Linux 5.14 declines, and they are taken on first use.
inline void FaultIn(std::byte* data, int64_t size) {
  const uintptr_t misalignment = reinterpret_cast<uintptr_t>(data) % sysconf(_SC_PAGESIZE);
  madvise(data - misalignment, size + misalignment, MADV_POPULATE_WRITE);
}

// The same for a range that is only to be read, as a copy-on-write one should be.
inline void FaultInForReading(std::byte* data, int64_t size) {
  const uintptr_t misalignment = reinterpret_cast<uintptr_t>(data) % sysconf(_SC_PAGESIZE);
  madvise(data - misalignment, size + misalignment, MADV_POPULATE_READ);
}

}  // namespace ferry
