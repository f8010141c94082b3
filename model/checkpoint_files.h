// Finds a checkpoint's files as people have them. A *path* is one .safetensors file, an index of
// several, a folder that has either, or a model's folder in a Hugging Face hub cache.
#pragma once

#include <string>
#include <vector>

#include "model/safetensors.h"

namespace ferry {

// The folder that has, or should have, the path's config.json. Links to files are not followed,
// since a hub cache keeps their targets under other names.
std::string FolderOf(const std::string& path);

// Any JSON file but an index is taken for the config itself.
std::string FindConfigFile(const std::string& path);

// In the order of the numbers in their names. It checks each header, and an index against them.
absl::StatusOr<std::vector<SafetensorsFileInfo>> InspectCheckpoint(const std::string& path);

// The names of the files beside a checkpoint that belong with it, such as its tokenizer's.
absl::StatusOr<std::vector<std::string>> CompanionsOf(const std::string& path);

}  // namespace ferry
