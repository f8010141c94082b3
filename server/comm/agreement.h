// Ranks agree on a collective before any output is written. Without that, a wrong size would hang a
// backend, pass silently, or kill the daemon.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/collective.h"
#include "server/comm/placement.h"
#include "server/transport/transport.h"

namespace ferry::server {

// What a rank called, or why its call was refused.
using CallSignature = absl::StatusOr<Collective>;

struct AgreementResult {
  // Some node is closing the group. All nodes have finished every earlier collective.
  bool closing = false;
  // OK if all ranks made the same call, and its parts are as long as their receivers expect.
  // Otherwise a Mismatch that says how they differ.
  absl::Status mismatch;
  // By node: the others' inline payloads, if there is no mismatch and every node has brought one.
  std::vector<absl::string_view> payloads;
};

// A node's inline payload, in pieces.
using InlinePayload = std::vector<absl::string_view>;

// A group keeps these, since fresh memory would cost more than the messages. A result's payloads
// lie here until the next agreement.
struct AgreementBuffers {
  std::string sent;
  std::vector<std::shared_ptr<char>> received;  // By step.
};

// The most bytes that a node may bring to an agreement; see inline_payload.h.
size_t LargestInlinePayload(const Placement& placement);

// Blocks until every node has called it for this sequence number, and gives all the same result.
// `signatures` are by local rank; a node that is closing the group passes none. `transport` may be
// null if there is only one node. An error is the transport's.
absl::StatusOr<AgreementResult> Agree(const Placement& placement, Transport* transport,
                                      uint64_t sequence, absl::Span<const CallSignature> signatures,
                                      AgreementBuffers& buffers,
                                      const std::optional<InlinePayload>& payload = std::nullopt);

}  // namespace ferry::server
