#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model/presets.h"
#include "model/safetensors.h"

namespace ferry {

// The keys under which a rank's file says what it is.
inline constexpr char kLayoutKey[] = "ferry.layout";
inline constexpr char kRankKey[] = "ferry.rank";

// A checkpoint, matched with its config and its layout.
struct StoredModel {
  struct Location {
    int file = 0;
    int64_t offset = 0;
  };

  // `files` are those of `path`. With no `spec`, it is what they say, or else hf. InvalidArgument,
  // naming the file and the tensor, unless they have just the layout's buffers.
  static absl::StatusOr<StoredModel> Match(const std::string& path,
                                           std::vector<SafetensorsFileInfo> files,
                                           ModelConfig config, std::optional<LayoutSpec> spec);

  Model model;  // With the files' dtypes.
  LayoutSpec spec;
  Layout layout;
  std::vector<SafetensorsFileInfo> files;
  std::vector<std::vector<Location>> buffers;  // By rank.
};

}  // namespace ferry
