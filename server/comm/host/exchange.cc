#include "server/comm/host/algorithms.h"
#include "server/comm/host/copies.h"

namespace ferry::server::host {
namespace {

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

const HostAlgorithm kExchange = {ExchangeLocally, ExchangeAcrossNodes};

}  // namespace ferry::server::host
