// Internal: a minimal client of PyTorch's TCPStore, for programs that do not load PyTorch.
#pragma once

#include <string>

#include "core/status.h"

namespace ferry::internal {

// Sets `key` to `value` unless it is already set, and returns the stored value. Blocks.
absl::StatusOr<std::string> SetIfAbsent(const std::string& host, int port, const std::string& key,
                                        const std::string& value);

}  // namespace ferry::internal
