// Internal: the scales of block-FP8 weights, which are cut and fused as their weights are.
#pragma once

#include "core/layout.h"
#include "model/model.h"

namespace ferry {

// Gives each tensor in `model.scales`, and each buffer that has pieces of one, a NAME_scale_inv.
// InvalidArgument if the layout cuts or joins a weight within a block.
absl::Status AddBlockScales(const Model& model, Layout& layout);

}  // namespace ferry
