#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>

namespace ferry {

inline constexpr int64_t kHugePageBytes = int64_t{2} << 20;

// mmap() of a file. A large mapping starts on a huge page's boundary, or the kernel could not map
// the file's huge pages whole.
inline void* MapAligned(int fd, int64_t offset, int64_t size, int protection, int flags) {
  if (size < kHugePageBytes) return mmap(nullptr, size, protection, flags, fd, offset);
  const int64_t room = size + kHugePageBytes;
  void* const reserved = mmap(nullptr, room, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (reserved == MAP_FAILED) return MAP_FAILED;
  auto* const first = static_cast<std::byte*>(reserved);
  const int64_t page = sysconf(_SC_PAGESIZE);
  const auto lead = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(first) % kHugePageBytes);
  const int64_t end = lead + (size + page - 1) / page * page;
  if (mmap(first + lead, size, protection, flags | MAP_FIXED, fd, offset) == MAP_FAILED) {
    munmap(first, room);
    return MAP_FAILED;
  }
  munmap(first, lead);
  munmap(first + end, room - end);
  return first + lead;
}

// Puts an aligned range of shared memory on one huge page, which every process then maps with a
// single entry. That works from Linux 6.1, whatever shmem_enabled says, except "deny".
inline bool MakeHugePage(std::byte* data) {
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, which older headers lack.
  // The kernel refuses a range that has no page at all.
  [[maybe_unused]] const std::byte touched = *static_cast<const volatile std::byte*>(data);
  return madvise(data, kHugePageBytes, kCollapse) == 0;
}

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

}  // namespace ferry
