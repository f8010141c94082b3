#include "kernels/copy/copy.h"

#include <algorithm>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/copy/copy.cc"
#include "hwy/foreach_target.h"

#include "hwy/cache_control.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace ferry::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr int64_t kLineBytes = 64;

// Streams whole cache lines only: a partial one would be read after all.
HWY_INLINE void Copy(const std::byte* from, std::byte* to, int64_t size, StoreHint hint) {
  constexpr int64_t kShortestStream = 512;
  if (hint == StoreHint::kCached || size < kShortestStream || HWY_TARGET == HWY_SCALAR) {
    std::memcpy(to, from, size);
    return;
  }
  const hn::ScalableTag<uint8_t> d;
  const auto head = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(to) % kLineBytes);
  const int64_t tail = size - (size - head) % std::max<int64_t>(kLineBytes, hn::Lanes(d));
  std::memcpy(to, from, head);
  for (int64_t i = head; i < tail; i += static_cast<int64_t>(hn::Lanes(d))) {
    hn::Stream(hn::LoadU(d, reinterpret_cast<const uint8_t*>(from + i)), d,
               reinterpret_cast<uint8_t*>(to + i));
  }
  std::memcpy(to + tail, from + tail, size - tail);
}

void FanOutImpl(const std::byte* from, absl::Span<std::byte* const> to, int64_t offset,
                int64_t size, StoreHint hint) {
  // A block stays in the first-level cache while it goes to each destination.
  constexpr int64_t kBlockBytes = 16 * kKiB;
  const int64_t end = offset + size;
  for (; offset < end; offset += kBlockBytes) {
    for (std::byte* destination : to) {
      Copy(from + offset, destination + offset, std::min(kBlockBytes, end - offset), hint);
    }
  }
  if (hint == StoreHint::kStreaming) hwy::FlushStream();
}

void CopyRunsImpl(absl::Span<const ByteRun> runs, StoreHint hint) {
  for (const ByteRun& run : runs) Copy(run.from, run.to, run.size, hint);
  if (hint == StoreHint::kStreaming) hwy::FlushStream();
}

}  // namespace
}  // namespace ferry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferry {

HWY_EXPORT(FanOutImpl);
HWY_EXPORT(CopyRunsImpl);

void FanOut(const std::byte* from, absl::Span<std::byte* const> to, int64_t offset, int64_t size,
            StoreHint hint) {
  HWY_DYNAMIC_DISPATCH(FanOutImpl)(from, to, offset, size, hint);
}

void CopyRuns(absl::Span<const ByteRun> runs, StoreHint hint) {
  HWY_DYNAMIC_DISPATCH(CopyRunsImpl)(runs, hint);
}

}  // namespace ferry
#endif
