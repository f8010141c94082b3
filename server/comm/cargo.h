// A small collective's inputs travel with the ballots, as *cargo*, which saves a round of messages.
// Every node then has all ranks' inputs, and goes on as if it were the only one.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "server/comm/agreement.h"
#include "server/comm/communicator.h"

namespace ferry::server {

// This node's, if it can have any. `votes` and `buffers` are by local rank.
std::optional<std::string> PackCargo(const Placement& placement, absl::Span<const Vote> votes,
                                     absl::Span<const RankBuffers> buffers);

// Every rank's buffers: the local ones as they are, and the others' inputs in `cargo`.
absl::StatusOr<std::vector<RankBuffers>> UnpackCargo(const Placement& placement,
                                                     const Collective& collective,
                                                     std::vector<RankBuffers> buffers,
                                                     std::vector<std::string>& cargo);

}  // namespace ferry::server
