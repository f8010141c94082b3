// Internal: where a preset puts the tensors that a model has beyond its family's.
#pragma once

#include "model/preset.h"

namespace ferry {

// InvalidArgument, naming the extras that the preset has no place for. A preset that keeps
// transformers' modules whole has a place for all. Other presets have a place only for a *head*: a
// module outside the model's own that takes its hidden state.
absl::Status CheckExtrasFit(const Model& model, const Preset& preset);

// A weight or bias is cut if the preset cuts every parameter. Anything else is whole on each rank.
void AddExtras(const Model& model, const Preset& preset, int rank, RankBuilder& builder);

}  // namespace ferry
