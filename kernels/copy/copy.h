// Plain copies. Any alignment will do; sources and destinations must not overlap.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/types/span.h"
#include "kernels/store_hint.h"

namespace ferry {

// Copies `size` bytes at `offset` from `from` to each of `to`, reading memory only once.
void FanOut(const std::byte* from, absl::Span<std::byte* const> to, int64_t offset, int64_t size,
            StoreHint hint);

struct ByteRun {
  const std::byte* from;
  std::byte* to;
  int64_t size;
};

void CopyRuns(absl::Span<const ByteRun> runs, StoreHint hint);

// For many short copies. Other threads may not see them until Fence().
void CopyUnfenced(const ByteRun& run, StoreHint hint);
void Fence(StoreHint hint);

}  // namespace ferry
