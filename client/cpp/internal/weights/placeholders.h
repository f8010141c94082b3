// Internal: ZeRO-3 keeps a model's weights elsewhere, and leaves *placeholders* of the shape [0] in
// its state dict.
#pragma once

#include "client/cpp/weights.h"

namespace ferry::internal {

// Fails if `entries` look like placeholders: a weight is empty, or most entries are. (ZeRO-3 leaves
// small parameters whole, and any model may have an empty buffer.) `what` names the state dict.
absl::Status CheckNoPlaceholders(absl::string_view what, const StateDict& state,
                                 const std::vector<int>& entries, const RankLayout* rank);

}  // namespace ferry::internal
