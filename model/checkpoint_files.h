// Finds a checkpoint's files as people have them. A *path* is one .safetensors file, an index of
// several, a folder that has either, or a model's folder or name in a Hugging Face hub cache.
#pragma once

#include <string>
#include <vector>

#include "model/safetensors.h"

namespace ferry {

// The keys under which a rank's file says what it is.
inline constexpr char kLayoutKey[] = "ferry.layout";
inline constexpr char kRankKey[] = "ferry.rank";
inline constexpr char kExtrasKey[] = "ferry.extras";  // JSON: the whole shape of each, by name.

// The folder that has, or should have, the path's config.json. Links to files are not followed,
// since a hub cache keeps their targets under other names.
absl::StatusOr<std::string> FolderOf(const std::string& path);

// Any JSON file but an index is taken for the config itself.
absl::StatusOr<std::string> FindConfigFile(const std::string& path);

// The files, in the order of the numbers in their names. Checks each header, and any index against
// the headers. InvalidArgument, naming both, if a folder has more than one checkpoint.
absl::StatusOr<std::vector<SafetensorsFileInfo>> InspectCheckpoint(const std::string& path);

// The files in a checkpoint's folder, other than its weights, index, config and hidden files.
struct SideFiles {
  static absl::StatusOr<SideFiles> In(const std::string& folder,
                                      const std::vector<SafetensorsFileInfo>& weights);

  std::vector<std::string> companions;  // Files that go with the model, such as its tokenizer.
  std::vector<std::string> others;
};

}  // namespace ferry
