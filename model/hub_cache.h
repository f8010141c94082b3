// Models that Hugging Face's tools have downloaded. Nothing here uses the network.
#pragma once

#include <string>

#include "core/status.h"

namespace ferry {

// What a user's path means:
//   - for a model's folder in a hub cache, the snapshot of its main branch, or else its only one;
//   - for a name such as "org/model" at which there is no file, the same in this user's cache;
//   - otherwise the path itself.
// NotFound, with how to download it, if the cache lacks the name or the snapshot.
absl::StatusOr<std::string> ResolveHubPath(const std::string& path);

}  // namespace ferry
