// Rewrites a checkpoint in another layout, in memory that does not grow with its weights.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "model/layout_spec.h"

namespace ferry {

// Called on any thread, one call at a time. An error stops the work, and becomes its result.
using ReshardProgress = std::function<absl::Status(int64_t written_bytes, int64_t total_bytes)>;

struct ReshardOptions {
  std::string input;   // A path as in checkpoint_files.h.
  std::string output;  // A folder that is new or empty.
  // Default: what the files say that they are, or else hf.
  std::optional<LayoutSpec> from;
  LayoutSpec to;
  std::string config;  // Default: the config.json beside the input.
  ReshardProgress progress;
  // With a layout file: patterns of the tensors that the output may lack.
  std::vector<std::string> ignore;
};

struct ReshardResult {
  LayoutSpec from;
  int file_count = 0;  // One for each rank.
  int64_t bytes = 0;   // Of their tensors.
  // What the input has and the output has not.
  std::vector<std::string> derived_tensors;
  std::vector<std::string> other_files;
};

// Also copies the config and the tokenizer. The output folder appears whole or not at all.
absl::StatusOr<ReshardResult> Reshard(const ReshardOptions& options);

}  // namespace ferry
