#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model/checkpoint_files.h"
#include "model/presets.h"

namespace ferry {

// A checkpoint, matched with its config and its layout.
struct StoredModel {
  struct Location {
    int file = 0;
    int64_t offset = 0;
  };

  // `files` are those of `path`. `spec` defaults to the layout in their metadata, or else hf.
  // InvalidArgument, naming the file and the tensor, if a buffer of the layout is missing or the
  // layout has no place for a tensor.
  static absl::StatusOr<StoredModel> Match(const std::string& path,
                                           std::vector<SafetensorsFileInfo> files,
                                           ModelConfig config, std::optional<LayoutSpec> spec);

  // Like Match() with no config, so `model` stays empty. `spec` is a layout file, or hf for the
  // files' tensors as they are.
  static absl::StatusOr<StoredModel> MatchWithoutFamily(const std::string& path,
                                                        std::vector<SafetensorsFileInfo> files,
                                                        const LayoutSpec& spec);

  // The layout that the files of `folder` say they have, or else hf.
  static absl::StatusOr<LayoutSpec> SaidLayout(const std::string& folder,
                                               const std::vector<SafetensorsFileInfo>& files);

  Model model;  // With the files' dtypes, scales and extras.
  LayoutSpec spec;
  Layout layout;
  std::vector<SafetensorsFileInfo> files;
  std::vector<std::vector<Location>> buffers;  // By rank.
  // Tensors in the files that frameworks recompute, and that `layout` leaves out.
  std::vector<std::string> derived;
};

}  // namespace ferry
