// The files of a checkpoint that is being written.
#pragma once

#include <string>
#include <vector>

#include "core/layout.h"
#include "core/os/staged_folder.h"
#include "model/layout_spec.h"

namespace ferry {

// A rank's file, which has its header already. `extras` are those of the whole model.
struct RankFile {
  static absl::StatusOr<RankFile> Begin(const StagedFolder& folder, const LayoutSpec& spec,
                                        int rank, int rank_count,
                                        const std::vector<TensorSpec>& buffers,
                                        absl::Span<const TensorSpec> extras);

  std::string path;
  std::vector<int64_t> offsets;  // Of each buffer.
};

// For rank files that no preset describes.
absl::Status WriteLayoutFile(const StagedFolder& folder, const Layout& layout);

absl::Status WriteNewFile(const std::string& path, const std::string& bytes);

}  // namespace ferry
