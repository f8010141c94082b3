#pragma once

#include <vector>

#include "proto/weights.pb.h"
#include "server/weights/common/version_layout.h"

namespace ferry::server {

// Passes if a layout that stands for the whole model accounts for every published tensor: it is
// among `own` or another rank's, is tied to one of those or holds its scales, is no weight, or is
// ignored. The error names the rest.
absl::Status CheckWholeModel(const std::vector<TensorSpec>& own, const v1::Want& want,
                             const VersionLayout& version);

}  // namespace ferry::server
