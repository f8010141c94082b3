#pragma once

#include <memory>
#include <string>

#include "client/cpp/internal/rpc/call_stream.h"

namespace ferry::internal {

// Opens a call stream over shared memory, to a daemon on this node.
absl::StatusOr<std::unique_ptr<CallStream>> OpenRingStream(const std::string& socket_path,
                                                           const std::string& client_secret);

}  // namespace ferry::internal
