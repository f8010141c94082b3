#include "server/comm/host/host_copies.h"

#include <algorithm>
#include <numeric>

namespace ferry::server {
namespace {

// Has `kernel` copy `from` to each local rank's output number `index`, `offset` bytes in, unless it
// lies there already.
void Spread(const HostRound& round, Block from, int index, CopyKernel& kernel, int64_t offset = 0) {
  CopyKernel::Source source = {.from = from.data(), .size = std::ssize(from)};
  for (const RankBuffers& local : round.buffers) {
    if (local.outputs.empty()) continue;
    std::byte* const to = local.outputs[index].data() + offset;
    if (to != from.data()) source.to.push_back(to);
    if (round.collective.kind == Collective::Kind::kAllGatherShared) break;  // All have this one.
  }
  if (!source.to.empty()) kernel.sources.push_back(std::move(source));
}

// Runs kernels beside the transfers.
class Background {
 public:
  explicit Background(const HostRound& round) : round_(round) {}

  void Launch(Kernel kernel) { running_.push_back(round_.Launch(std::move(kernel))); }

  absl::Status Finish(absl::Status status) {
    for (std::future<absl::Status>& kernel : running_) status.Update(kernel.get());
    return status;
  }

 private:
  const HostRound& round_;
  std::vector<std::future<absl::Status>> running_;
};

Kernel GatherLocally(const HostRound& round) {
  CopyKernel kernel;
  for (size_t i = 0; i < round.buffers.size(); ++i) {
    Spread(round, round.buffers[i].inputs[0], round.placement.local_ranks()[i], kernel);
  }
  return kernel;
}

absl::Status GatherInLogSteps(const HostRound& round, const std::vector<int64_t>& node_sizes) {
  const auto pack = [&](std::byte* next) {
    for (const RankBuffers& local : round.buffers) {
      next = std::ranges::copy(local.inputs[0], next).out;
    }
    return absl::OkStatus();
  };
  FERRY_ASSIGN_OR_RETURN(const std::vector<std::byte*> blocks,
                         round.ShareAmongNodes(node_sizes, pack));
  CopyKernel unpack;
  for (int node = 0; node < round.placement.node_count(); ++node) {
    std::byte* next = blocks[node];
    for (const int rank : round.placement.ranks[node]) {
      const Block block(next, round.buffers[0].outputs[rank].size());
      Spread(round, block, rank, unpack);
      next += block.size();
    }
  }
  return round.Run(std::move(unpack));
}

// Blocks land in the first local rank's outputs, and are passed on from there, while the kernel
// threads copy them to the other local ranks.
absl::Status GatherRoundTheRing(const HostRound& round) {
  const Placement& placement = round.placement;
  const std::vector<Block>& outputs = round.buffers[0].outputs;
  Background copies(round);
  copies.Launch(GatherLocally(round));
  Messages step;
  for (const RankBuffers& local : round.buffers) step.Send(placement.Neighbour(1), local.inputs[0]);

  for (int distance = 1; distance < placement.node_count(); ++distance) {
    Messages next;
    CopyKernel spread;
    for (const int rank : placement.ranks[placement.Neighbour(-distance)]) {
      step.Receive(placement.Neighbour(-1), outputs[rank]);
      next.Send(placement.Neighbour(1), outputs[rank]);
      Spread(round, outputs[rank], rank, spread);
    }
    if (absl::Status moved = round.Transfer(step); !moved.ok()) return copies.Finish(moved);
    copies.Launch(std::move(spread));
    step = std::move(next);
  }
  return copies.Finish(absl::OkStatus());
}

absl::Status GatherAcrossNodes(const HostRound& round) {
  std::vector<int64_t> node_sizes;
  for (const std::vector<int>& ranks : round.placement.ranks) {
    int64_t& size = node_sizes.emplace_back();
    for (const int rank : ranks) size += std::ssize(round.buffers[0].outputs[rank]);
  }
  return std::reduce(node_sizes.begin(), node_sizes.end()) <= kSmallPayloadBytes
             ? GatherInLogSteps(round, node_sizes)
             : GatherRoundTheRing(round);
}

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

Kernel ExchangeLocally(const HostRound& round) {
  const std::vector<int>& ranks = round.placement.local_ranks();
  CopyKernel kernel;
  for (size_t source = 0; source < ranks.size(); ++source) {
    for (size_t destination = 0; destination < ranks.size(); ++destination) {
      const Block from = round.buffers[source].inputs[ranks[destination]];
      std::byte* const to = round.buffers[destination].outputs[ranks[source]].data();
      if (!from.empty() && to != from.data()) {
        kernel.sources.push_back({from.data(), {to}, std::ssize(from)});
      }
    }
  }
  return kernel;
}

// Both ends of a link list its blocks by source rank, and then by destination rank.
absl::Status ExchangeAcrossNodes(const HostRound& round) {
  Messages all;
  for (int distance = 1; distance < round.placement.node_count(); ++distance) {
    const int node = round.placement.Neighbour(distance);
    for (const RankBuffers& local : round.buffers) {
      for (const int rank : round.placement.ranks[node]) all.Send(node, local.inputs[rank]);
    }
    for (const int rank : round.placement.ranks[node]) {
      for (const RankBuffers& local : round.buffers) all.Receive(node, local.outputs[rank]);
    }
  }
  Background copies(round);
  copies.Launch(ExchangeLocally(round));
  return copies.Finish(round.Transfer(all));
}

}  // namespace

const HostAlgorithm kHostAllGather = {GatherLocally, GatherAcrossNodes};
const HostAlgorithm kHostBroadcast = {BroadcastLocally, BroadcastAcrossNodes};
const HostAlgorithm kHostExchange = {ExchangeLocally, ExchangeAcrossNodes};

}  // namespace ferry::server
