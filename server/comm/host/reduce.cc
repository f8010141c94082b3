#include <algorithm>

#include "core/rounding.h"
#include "server/comm/host/algorithms.h"
#include "server/comm/host/partials.h"

namespace ferry::server::host {
namespace {

Kernel ReduceLocally(const HostRound& round) {
  ReduceKernel kernel = IntoResults(round, round.collective.dtype);
  kernel.parts = {Cut(round, 0, round.buffers, 0, kMaxElements)};
  return kernel;
}

// Every node gets all partials, and combines them itself.
absl::Status ReduceInLogSteps(const HostRound& round) {
  FERRY_RETURN_IF_ERROR(round.AwaitStaged());
  const DType dtype = PartialDType(round);
  const Part whole = Cut(round, 0, round.buffers, 0, kMaxElements);
  const auto make_partial = [&](std::byte* partial) {
    ReduceKernel within = IntoPartials(round);
    within.parts = {{whole.sources, {partial}, whole.count}};
    return round.Run(std::move(within));
  };
  FERRY_ASSIGN_OR_RETURN(
      const std::vector<std::byte*> partials,
      round.ShareAmongNodes(std::vector(round.placement.node_count(), whole.count * SizeOf(dtype)),
                            make_partial));
  ReduceKernel across = IntoResults(round, dtype);
  across.parts = {{{partials.begin(), partials.end()}, whole.destinations, whole.count}};
  return round.Run(std::move(across));
}

// Each node reduces `share` of the elements from `begin` on, and passes the result to the nodes
// that want it.
void PlanWindow(const HostRound& round, int64_t begin, int64_t share, Window& window) {
  const Placement& placement = round.placement;
  const int64_t width = SizeOf(round.collective.dtype);
  std::vector<std::vector<Part>> parts;
  for (int node = 0; node < placement.node_count(); ++node) {
    parts.push_back({Cut(round, 0, round.buffers, begin + node * share, share)});
  }
  Part& own = parts[placement.self][0];
  if (own.destinations.empty()) own.destinations = {window.scratch.Take(own.count * width)};
  window.input_end = (begin + share * placement.node_count()) * width;
  ReduceAtOwners(round, parts, window);

  const int root_node = placement.NodeOf(round.collective.root);
  for (int distance = 1; distance < placement.node_count(); ++distance) {
    const int node = placement.Neighbour(distance);
    if (!round.collective.has_root() || node == root_node) {
      window.results.Send(node, Block(own.destinations[0], own.count * width));
    }
    const auto& [sources, destinations, count] = parts[node][0];
    if (!destinations.empty()) window.results.Receive(node, Block(destinations[0], count * width));
    if (destinations.size() > 1) {
      window.spread.sources.push_back(
          {destinations[0], {destinations.begin() + 1, destinations.end()}, count * width});
    }
  }
}

absl::Status ReduceAcrossNodes(const HostRound& round) {
  const int node_count = round.placement.node_count();
  const int64_t count = CountOf(round, 0);
  if (count * SizeOf(PartialDType(round)) <= kSmallPayloadBytes / node_count) {
    return ReduceInLogSteps(round);
  }
  const int64_t share =
      std::min(LongestPart(round, node_count), DivideRoundingUp(count, node_count));
  const int64_t length = share * node_count;
  return RunWindows(round, DivideRoundingUp(count, length), [&](int64_t index, Window& window) {
    PlanWindow(round, index * length, share, window);
  });
}

}  // namespace

const HostAlgorithm kReduce = {ReduceLocally, ReduceAcrossNodes};

}  // namespace ferry::server::host
