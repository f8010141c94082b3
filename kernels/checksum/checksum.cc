#include "kernels/checksum/checksum.h"

#include "kernels/prefetch.h"
#include "xxhash.h"
#ifdef __x86_64__
#include "xxh_x86dispatch.h"  // Has the same names pick the widest vectors at run time.
#endif

namespace ferry {

uint64_t Checksum(const void* data, int64_t size, uint64_t seed) {
  return seed == 0 ? XXH3_64bits(data, size) : XXH3_64bits_withSeed(data, size, seed);
}

void ChecksumStretches(absl::Span<const std::byte> bytes, uint64_t* checksums) {
  for (size_t at = 0; at < bytes.size(); at += kStretchBytes) {
    PrefetchAhead(&bytes[at], kStretchBytes);
    *checksums++ = ChecksumOfValues(bytes.subspan(at, kStretchBytes));
  }
}

}  // namespace ferry
