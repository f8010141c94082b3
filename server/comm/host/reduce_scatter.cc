#include <algorithm>

#include "core/rounding.h"
#include "server/comm/host/algorithms.h"
#include "server/comm/host/partials.h"

namespace ferry::server::host {
namespace {

// A part for each of a node's ranks.
std::vector<Part> CutForRanks(const HostRound& round, int node, int64_t begin, int64_t longest) {
  std::vector<Part> parts;
  for (const int rank : round.placement.ranks[node]) {
    const auto receiver = node == round.placement.self
                              ? absl::MakeConstSpan(&round.buffers[parts.size()], 1)
                              : absl::Span<const RankBuffers>();
    parts.push_back(Cut(round, rank, receiver, begin, longest));
  }
  return parts;
}

Kernel ReduceScatterLocally(const HostRound& round) {
  ReduceKernel kernel = IntoResults(round, round.collective.dtype);
  kernel.parts = CutForRanks(round, round.placement.self, 0, kMaxElements);
  return kernel;
}

absl::Status ReduceScatterAcrossNodes(const HostRound& round) {
  const Placement& placement = round.placement;
  int64_t count = 0;
  for (int rank = 0; rank < placement.size; ++rank) count = std::max(count, CountOf(round, rank));
  int64_t most_ranks = 0;
  for (const auto& ranks : placement.ranks) most_ranks = std::max(most_ranks, std::ssize(ranks));
  const int64_t longest = LongestPart(round, most_ranks * placement.node_count());

  return RunWindows(round, DivideRoundingUp(count, longest), [&](int64_t index, Window& window) {
    std::vector<std::vector<Part>> parts;
    for (int node = 0; node < placement.node_count(); ++node) {
      parts.push_back(CutForRanks(round, node, index * longest, longest));
    }
    ReduceAtOwners(round, parts, window);
  });
}

}  // namespace

const HostAlgorithm kReduceScatter = {ReduceScatterLocally, ReduceScatterAcrossNodes};

}  // namespace ferry::server::host
