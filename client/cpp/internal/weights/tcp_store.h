// Internal: the one call that is needed of PyTorch's TCPStore, for programs that do not load
// PyTorch.
#pragma once

#include <string>

#include "core/status.h"

namespace ferry::internal {

// Gives `key` the value unless it has one, and returns the one that it has then. Blocks.
absl::StatusOr<std::string> SetIfAbsent(const std::string& host, int port, const std::string& key,
                                        const std::string& value);

}  // namespace ferry::internal
