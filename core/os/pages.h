#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>

namespace ferry {

// Takes the page faults of a writable range of shared memory, and changes no byte. The cgroup of
// the process that first touches a page pays for it, so the daemon calls this before a client may.
inline void FaultIn(std::byte* data, int64_t size) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  const auto misalignment = static_cast<int64_t>(reinterpret_cast<uintptr_t>(data) % page);
  if (madvise(data - misalignment, size + misalignment, MADV_POPULATE_WRITE) == 0) return;
  if (errno != EINVAL) return;
  // Linux before 5.14 lacks that advice. A read allocates a page of shared memory too.
  const volatile std::byte* const bytes = data;
  for (int64_t offset = 0; offset < size; offset += page - (offset + misalignment) % page) {
    [[maybe_unused]] const std::byte touched = bytes[offset];
  }
}

// Saves the faults of a range that is only to be read, as a copy-on-write one should be. Before
// Linux 5.14 they are taken on first use.
inline void FaultInForReading(std::byte* data, int64_t size) {
  const uintptr_t misalignment = reinterpret_cast<uintptr_t>(data) % sysconf(_SC_PAGESIZE);
  madvise(data - misalignment, size + misalignment, MADV_POPULATE_READ);
}

}  // namespace ferry
