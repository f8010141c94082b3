// What the name of a state dict's entry says about it, by the frameworks' conventions.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/layout.h"

namespace ferry {

// "weight" for "mlp.up_proj.weight".
absl::string_view LastPartOf(absl::string_view name);

// Whether a weight of this dtype may be *codes*, which mean nothing without their scales.
bool MayBeCodes(DType dtype);

// Where checkpoints keep the scales of "m.weight": "m.weight_scale_inv", "m.weight_scale" and
// "m.scale". The last is empty for any other name.
std::array<std::string, 3> ScaleNamesOf(absl::string_view weight);

// Whether `name` is a weight's scales. `is_codes(n)`: the model has a tensor n that may be codes.
bool IsScales(absl::string_view name, absl::FunctionRef<bool(absl::string_view)> is_codes);

// Transformer Engine's `_extra_state`, and vLLM's `_k_scale` and its like. They are in state
// dicts, but are no weights, and no layout has a place for them.
bool IsFrameworkState(absl::string_view name);

// The scales of vLLM's attention, which keep their defaults unless a checkpoint has them.
bool IsAttentionScale(const TensorSpec& tensor);

// "'a', 'b' and 7 more".
std::string FormatNames(const std::vector<absl::string_view>& names);

// "; the nearest is '_orig_mod.w'", or empty if there are no `specs`. Takes one pass over them.
std::string MentionNearest(absl::string_view name, const std::vector<TensorSpec>& specs);

}  // namespace ferry
