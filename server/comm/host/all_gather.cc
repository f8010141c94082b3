#include <algorithm>
#include <numeric>

#include "server/comm/host/algorithms.h"
#include "server/comm/host/copies.h"

namespace ferry::server::host {
namespace {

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
  Kernel to_copy = GatherLocally(round);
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
    const absl::Status moved = round.Transfer(step, [&] { copies.Launch(std::move(to_copy)); });
    if (!moved.ok()) return copies.Finish(moved);
    to_copy = std::move(spread);
    step = std::move(next);
  }
  copies.Launch(std::move(to_copy));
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

}  // namespace

const HostAlgorithm kAllGather = {GatherLocally, GatherAcrossNodes};

}  // namespace ferry::server::host
