// Internal: ZeRO-3 keeps a model's weights elsewhere, and leaves *placeholders* of the shape [0] in
// its state dict.
#pragma once

#include "client/cpp/weights.h"

namespace ferry::internal {

// Passes unless these entries look like that. ZeRO-3 leaves small parameters whole, and any model
// may have an empty buffer, so it takes an empty weight or a majority. `what` names the state dict.
absl::Status CheckNoPlaceholders(absl::string_view what, const StateDict& state,
                                 const std::vector<int>& entries, const RankLayout* rank);

}  // namespace ferry::internal
