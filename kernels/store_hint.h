#pragma once

#include <cstdint>

#include "core/limits.h"

namespace ferry {

// How a kernel writes. The result is the same either way.
enum class StoreHint {
  kCached,
  // Past the cache, which saves reading each line before overwriting it.
  kStreaming,
};

// For an op that writes `bytes` in all: a result that the cache could not keep is streamed.
constexpr StoreHint StoreHintFor(int64_t bytes) {
  return bytes >= 16 * kMiB ? StoreHint::kStreaming : StoreHint::kCached;
}

}  // namespace ferry
