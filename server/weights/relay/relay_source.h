#pragma once

#include <atomic>
#include <optional>
#include <stop_token>

#include "server/weights/store/relayed_copy.h"
#include "server/weights/transfer/node_source.h"

namespace ferry::server {

// One try at taking a copy's missing blocks from a relay.
struct RelayPull {
  const SourceServices& services;
  const RelayedCopies& copies;
  v1::Relay relay;
  std::optional<v1::Member> holder;  // For LagWatch to probe.
  RelayedCopy& copy;
  // The copy to apply deltas to, or 0 and null.
  ShardId base_id = {};
  const std::byte* base = nullptr;
  std::atomic<int64_t>& received_bytes;
};

// Blocks until the copy is whole, or the relay has failed, fallen silent for half the peer timeout,
// or proved slow. The blocks that have arrived stay in the copy. Aborted if the holder proved
// faster.
absl::Status TakeFromRelay(const RelayPull& pull, const std::stop_token& stop);

}  // namespace ferry::server
