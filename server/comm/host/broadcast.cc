#include <algorithm>

#include "server/comm/host/algorithms.h"
#include "server/comm/host/copies.h"

namespace ferry::server::host {
namespace {

// The root's tensor on its own node, and elsewhere the one in which the bytes land.
Block BroadcastBlock(const HostRound& round) {
  for (const RankBuffers& local : round.buffers) {
    if (!local.inputs.empty()) return local.inputs[0];
  }
  return round.buffers[0].outputs[0];
}

Kernel BroadcastLocally(const HostRound& round) {
  CopyKernel kernel;
  Spread(round, BroadcastBlock(round), 0, kernel);
  return kernel;
}

// Chunks flow down a tree, each node passing one on while it receives the next. The tree is bushy
// if latency matters most, and otherwise a chain, in which no node sends a byte twice.
absl::Status BroadcastAcrossNodes(const HostRound& round) {
  constexpr size_t kChunkBytes = 2 * kMiB;
  const Placement& placement = round.placement;
  const Block whole = BroadcastBlock(round);
  const int fan_out = std::ssize(whole) <= kSmallPayloadBytes ? 4 : 1;
  const int root_node = placement.NodeOf(round.collective.root);
  const int position = placement.Neighbour(-root_node);  // Counting from the root's node.
  const auto node_at = [&](int other) { return (root_node + other) % placement.node_count(); };
  const int children_end = std::min((position + 1) * fan_out + 1, placement.node_count());

  Background copies(round);
  Block previous;
  for (size_t offset = 0; offset < whole.size() || !previous.empty(); offset += previous.size()) {
    const Block chunk = whole.subspan(offset, kChunkBytes);
    Messages step;
    if (position > 0) step.Receive(node_at((position - 1) / fan_out), chunk);
    for (int child = position * fan_out + 1; child < children_end; ++child) {
      step.Send(node_at(child), previous);
    }
    if (absl::Status moved = round.Transfer(step); !moved.ok()) return copies.Finish(moved);
    CopyKernel spread;
    Spread(round, chunk, 0, spread, static_cast<int64_t>(offset));
    copies.Launch(std::move(spread));
    previous = chunk;
  }
  return copies.Finish(absl::OkStatus());
}

}  // namespace

const HostAlgorithm kBroadcast = {BroadcastLocally, BroadcastAcrossNodes};

}  // namespace ferry::server::host
