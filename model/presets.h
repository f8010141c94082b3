// The layouts that frameworks give a model. docs/layouts.md describes each.
#pragma once

#include "core/layout.h"
#include "model/layout_spec.h"
#include "model/model.h"

namespace ferry {

// Ranks are numbered as the framework does, and all are on node 0. InvalidArgument, with the reason
// and the degrees that work, if the model cannot take a degree; also if the layout has no place for
// an extra, or cuts within a block of scales. Scales follow the model's tensors, in their order.
absl::StatusOr<Layout> MakeLayout(const Model& model, const LayoutSpec& spec);

// MakeLayout() from text: the path of config.json or of its folder, and a spec.
absl::StatusOr<Layout> MakeLayout(const std::string& config_path, absl::string_view spec);

// Fills the nodes in rank order, from `first_node` on. Returns the number after the last.
int AssignNodes(Layout& layout, int ranks_per_node, int first_node = 0);

}  // namespace ferry
