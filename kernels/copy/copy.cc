#include "kernels/copy/copy.h"

#include <algorithm>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/copy/copy.cc"
#include "hwy/foreach_target.h"

#include "hwy/cache_control.h"
#include "hwy/highway.h"
#include "kernels/prefetch.h"

HWY_BEFORE_NAMESPACE();
namespace ferry::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Streams only whole cache lines, since a partial line must be read anyway. Even with cached
// stores, this loop is faster than memcpy from cold, small pages.
HWY_INLINE void Copy(const std::byte* from, std::byte* to, int64_t size, StoreHint hint) {
  constexpr int64_t kShortestLoop = 512;
  if (size < kShortestLoop || HWY_TARGET == HWY_SCALAR) {
    std::memcpy(to, from, size);
    return;
  }
  const hn::CappedTag<uint8_t, kLineBytes> d;
  const auto head = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(to) % kLineBytes);
  const int64_t tail = size - (size - head) % kLineBytes;
  const auto copy_lines = [&](auto store) HWY_ATTR {
    for (int64_t line = head; line < tail; line += kLineBytes) {
      PrefetchAhead(from + line, kLineBytes);
      for (size_t i = 0; i < kLineBytes; i += hn::Lanes(d)) {
        store(hn::LoadU(d, reinterpret_cast<const uint8_t*>(from + line + i)),
              reinterpret_cast<uint8_t*>(to + line + i));
      }
    }
  };
  std::memcpy(to, from, head);
  if (hint == StoreHint::kStreaming) {
    copy_lines([d](auto bytes, uint8_t* out) HWY_ATTR { hn::Stream(bytes, d, out); });
  } else {
    copy_lines([d](auto bytes, uint8_t* out) HWY_ATTR { hn::Store(bytes, d, out); });
  }
  std::memcpy(to + tail, from + tail, size - tail);
}

void FanOutImpl(const std::byte* from, absl::Span<std::byte* const> to, int64_t offset,
                int64_t size, StoreHint hint) {
  // A block stays in the first-level cache while it goes to each destination.
  constexpr int64_t kBlockBytes = 4 * kKiB;
  const int64_t end = offset + size;
  for (; offset < end; offset += kBlockBytes) {
    for (std::byte* destination : to) {
      Copy(from + offset, destination + offset, std::min(kBlockBytes, end - offset), hint);
    }
  }
  Fence(hint);
}

void CopyUnfencedImpl(const ByteRun& run, StoreHint hint) {
  Copy(run.from, run.to, run.size, hint);
}

void CopyRunsImpl(absl::Span<const ByteRun> runs, StoreHint hint) {
  for (size_t i = 0; i < runs.size(); ++i) {
    // Prefetch the next run, which hardware cannot predict. Its end lines are not streamed.
    if (i + 1 < runs.size() && runs[i + 1].size > 0) {
      const ByteRun& next = runs[i + 1];
      for (int64_t at = 0; at < std::min(next.size, kKiB); at += kLineBytes) {
        __builtin_prefetch(next.from + at);
      }
      __builtin_prefetch(next.to);
      __builtin_prefetch(next.to + next.size - 1);
    }
    Copy(runs[i].from, runs[i].to, runs[i].size, hint);
  }
  Fence(hint);
}

}  // namespace
}  // namespace ferry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferry {

HWY_EXPORT(FanOutImpl);
HWY_EXPORT(CopyUnfencedImpl);
HWY_EXPORT(CopyRunsImpl);

void FanOut(const std::byte* from, absl::Span<std::byte* const> to, int64_t offset, int64_t size,
            StoreHint hint) {
  HWY_DYNAMIC_DISPATCH(FanOutImpl)(from, to, offset, size, hint);
}

void CopyUnfenced(const ByteRun& run, StoreHint hint) {
  HWY_DYNAMIC_DISPATCH(CopyUnfencedImpl)(run, hint);
}

void Fence(StoreHint hint) {
  if (hint == StoreHint::kStreaming) hwy::FlushStream();
}

void CopyRuns(absl::Span<const ByteRun> runs, StoreHint hint) {
  HWY_DYNAMIC_DISPATCH(CopyRunsImpl)(runs, hint);
}

}  // namespace ferry
#endif
