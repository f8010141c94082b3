// Parallel loops for a process that has no thread pool. The threads last only as long as the call.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "core/limits.h"

namespace ferry {

// Threads should take the work in parts of about this size.
inline constexpr int64_t kPartBytes = 2 * kMiB;

// Runs each part in [0, count), in the default floating-point mode.
void ForEachPart(int64_t count, absl::FunctionRef<void(int64_t)> run);

// Covers `count` elements of `width` bytes with ranges.
void ForEachRange(int64_t count, int64_t width,
                  absl::FunctionRef<void(int64_t begin, int64_t end)> run);

}  // namespace ferry
