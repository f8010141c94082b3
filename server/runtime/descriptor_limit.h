#pragma once

#include "core/status.h"

namespace ferry::server {

// Refuses `count` more descriptors for arenas or links if they would eat into the quarter of the
// limit that is kept for connections. gRPC stops listening for good after one failed accept.
absl::Status CheckDescriptorsToSpare(int count);

}  // namespace ferry::server
