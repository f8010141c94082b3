// Internal: where a preset puts the tensors that a model has beyond its family's.
#pragma once

#include "model/preset.h"

namespace ferry {

// InvalidArgument, naming them, if the preset has no place for some. A preset that keeps
// transformers' modules whole has a place for all. Any other has one only for a *head*: a module
// outside the model's own that takes its hidden state.
absl::Status CheckExtrasFit(const Model& model, const Preset& preset);

// A weight or bias is cut if the preset cuts every parameter. Anything else is whole on each rank.
void AddExtras(const Model& model, const Preset& preset, int rank, RankBuilder& builder);

}  // namespace ferry
