// Internal: splits sizes by parallelism degrees (tp, pp, ...), and explains why a degree fails.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/interval.h"
#include "model/config.h"
#include "model/layout_spec.h"

namespace ferry {

constexpr int64_t DivideUp(int64_t size, int64_t parts) { return (size + parts - 1) / parts; }

// What is left of `part` within `size`, which may be nothing.
constexpr Interval Clip(Interval part, int64_t size) {
  return {std::clamp<int64_t>(part.start, 0, size), std::clamp<int64_t>(part.end, 0, size)};
}

// PyTorch's rule: equal parts, rounded up, so that the last ones may be short or empty.
constexpr Interval Chunk(int64_t size, int64_t parts, int64_t index) {
  return Clip({index * DivideUp(size, parts), (index + 1) * DivideUp(size, parts)}, size);
}

// A *reason* says why a degree does not work, and is empty if the degree works.
std::string UnlessDivides(int64_t degree, int64_t size, absl::string_view what);
std::string FirstReason(std::initializer_list<std::string> reasons);

// For Megatron and vLLM, which take more ranks than KV heads.
std::string UnlessSplitsLayers(int64_t tp, const ModelConfig& config);

// Fails if `degree` has a reason. The error lists the degrees up to `largest` that work.
absl::Status CheckDegree(absl::string_view axis, int64_t degree, int64_t largest,
                         absl::FunctionRef<std::string(int64_t degree)> reason);

// The layers of each pipeline stage, from their counts.
absl::StatusOr<std::vector<Interval>> StagesOf(const std::vector<int>& counts, int pp,
                                               const ModelConfig& config);

}  // namespace ferry
