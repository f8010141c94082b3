// Small exchanges among an epoch's nodes, over its links. Each blocks until all nodes have called
// it with the tag. `transport` may be null if there is only one node.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "server/comm/placement.h"
#include "server/transport/transport.h"

namespace ferry::server {

template <typename T>
std::byte* BytesOf(T* data) {
  return reinterpret_cast<std::byte*>(data);
}

// Merges every node's value into each one's, in log2(nodes) steps. `T` is plain data, and merging
// the same value twice must do no harm.
template <typename T>
absl::Status Disseminate(const Placement& placement, Transport* transport, uint64_t tag, T& value) {
  // After the step at distance d, a node has heard from the 2d nodes up to itself.
  for (int distance = 1; distance < placement.node_count(); distance *= 2) {
    T heard;
    FERRY_RETURN_IF_ERROR(transport->Transfer(
        tag, {{placement.Neighbour(distance), BytesOf(&value), sizeof(value)}},
        {{placement.Neighbour(-distance), BytesOf(&heard), sizeof(heard)}}, kNoTimeout));
    value.Merge(heard);
  }
  return absl::OkStatus();
}

// Gives each node's string, by node.
absl::StatusOr<std::vector<std::string>> GatherStrings(const Placement& placement,
                                                       Transport* transport, uint64_t tag,
                                                       std::string own);

}  // namespace ferry::server
