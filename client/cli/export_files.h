// What ferry export writes beside the weights, so that loaders can serve the folder.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "client/cpp/weights.h"
#include "core/layout.h"
#include "core/os/staged_folder.h"

namespace ferry::cli {

inline constexpr char kConfigFile[] = "config.json";
inline constexpr char kAdapterConfigFile[] = "adapter_config.json";

// A trainer's config has the trainer's dtype, and may say how readers are to quantize. Loaders take
// both to describe the files, so this makes them true. It says what it has changed in `notes`.
std::string FitConfigToWeights(const std::string& config, const Layout& layout,
                               std::vector<std::string>& notes);

// Adds the generation config and the adapter's config, where the version's metadata has them.
void AddFilesOfMetadata(const std::string& metadata, SmallFiles& files);

// Requires names that have passed CheckFileName().
absl::Status WriteFiles(const SmallFiles& files, const StagedFolder& folder);

// Gives the weights' file the name under which PEFT and vLLM look for an adapter.
absl::Status NameAsAdapter(const StagedFolder& folder);

}  // namespace ferry::cli
