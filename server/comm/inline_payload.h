// A small collective's inputs travel in the agreement's messages, as an *inline payload*, which
// saves a round. Every node then has all ranks' inputs, and goes on as if it were the only one.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "server/comm/agreement.h"
#include "server/comm/communicator.h"

namespace ferry::server {

// This node's payload, if its inputs are small enough. `signatures` and `buffers` are by local
// rank.
std::optional<InlinePayload> InlinePayloadOf(const Placement& placement,
                                             absl::Span<const CallSignature> signatures,
                                             absl::Span<const RankBuffers> buffers);

// Every rank's buffers: the local ones as they are, and the others' inputs in `payloads`.
absl::StatusOr<std::vector<RankBuffers>> UnpackInlinePayloads(
    const Placement& placement, const Collective& collective, std::vector<RankBuffers> buffers,
    absl::Span<const absl::string_view> payloads);

}  // namespace ferry::server
