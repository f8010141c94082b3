// Internal: what each framework's file gives to presets.cc.
#pragma once

#include <functional>

#include "model/layout_spec.h"
#include "model/rank_builder.h"

namespace ferry {

// Holds a reference to the model, which must outlive it.
struct Preset {
  int64_t rank_count = 1;
  std::function<void(int rank, RankBuilder&)> fill;
  // No module is renamed, fused with another, or split by tp.
  bool keeps_modules = false;
  // Adds a rank's part of an extra parameter. If this is empty, each rank has all of it.
  std::function<void(int rank, int tensor, RankBuilder&)> cut_extra;
};

// torch_presets.cc
absl::StatusOr<Preset> HfPreset(const Model& model, const LayoutSpec& spec);
absl::StatusOr<Preset> Fsdp2Preset(const Model& model, const LayoutSpec& spec);
absl::StatusOr<Preset> Zero3Preset(const Model& model, const LayoutSpec& spec);

// megatron_preset.cc
absl::StatusOr<Preset> MegatronPreset(const Model& model, const LayoutSpec& spec);

// vllm_preset.cc
absl::StatusOr<Preset> VllmPreset(const Model& model, const LayoutSpec& spec);

}  // namespace ferry
