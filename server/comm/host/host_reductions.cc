#include "server/comm/host/host_reductions.h"

#include <algorithm>

namespace ferry::server {
namespace {

using Part = ReduceKernel::Part;

// One step's partials take at most this much, and those that it receives as much again. A part
// larger than the second would only fall out of the cache.
constexpr int64_t kStepBytes = 16 * kMiB;
constexpr int64_t kLargestPartBytes = 2 * kMiB;

// A partial travels in the tensors' dtype, unless that could spoil a result that fits. A node's sum
// or product may leave the range of float16 or FP8 where the total does not, and so travels as
// float32. bfloat16 has that range already. An extreme, or a lone rank's input, is exact as it is.
DType PartialDType(const HostRound& round) {
  const Collective& collective = round.collective;
  const bool has_short_range = IsFloat8(collective.dtype) || collective.dtype == DType::kFloat16;
  const bool is_exact = collective.reduction == Reduction::kMin ||
                        collective.reduction == Reduction::kMax ||
                        round.placement.size == round.placement.node_count();
  return has_short_range && !is_exact ? DType::kFloat32 : collective.dtype;
}

ReduceKernel IntoPartials(const HostRound& round) {
  return {{round.collective.reduction, round.collective.dtype, PartialDType(round)}};
}

ReduceKernel IntoResults(const HostRound& round, DType from) {
  const Reduction reduction = round.collective.reduction;
  return {{reduction, from, round.collective.dtype,
           reduction == Reduction::kAvg ? round.placement.size : 1}};
}

int64_t CountOf(const HostRound& round, int input) {
  return std::ssize(round.buffers[0].inputs[input]) / SizeOf(round.collective.dtype);
}

// The elements that a part may have in a step with `part_count` of them.
int64_t LongestPart(const HostRound& round, int64_t part_count) {
  const int64_t bytes = std::min(kLargestPartBytes, kStepBytes / part_count);
  return std::max<int64_t>(1, bytes / SizeOf(PartialDType(round)));
}

// Up to `longest` elements from `begin` of each local rank's input number `input`, bound for the
// outputs of `receivers`.
Part Cut(const HostRound& round, int input, absl::Span<const RankBuffers> receivers, int64_t begin,
         int64_t longest) {
  begin = std::min(begin, CountOf(round, input));
  const int64_t offset = begin * SizeOf(round.collective.dtype);
  Part part = {.count = std::min(longest, CountOf(round, input) - begin)};
  for (const RankBuffers& local : round.buffers) {
    part.sources.push_back(local.inputs[input].data() + offset);
  }
  for (const RankBuffers& local : receivers) {
    if (!local.outputs.empty()) part.destinations.push_back(local.outputs[0].data() + offset);
  }
  return part;
}

// Sends each node the partials of its parts, and combines those of this node's own into their
// destinations. `parts` is by node.
absl::Status ReduceAtOwners(const HostRound& round, const std::vector<std::vector<Part>>& parts) {
  const Placement& placement = round.placement;
  const DType dtype = PartialDType(round);
  const bool input_is_partial = round.buffers.size() == 1 && dtype == round.collective.dtype;
  ReduceKernel within = IntoPartials(round);
  ReduceKernel across = IntoResults(round, dtype);
  Messages messages;
  for (int owner = 0; owner < placement.node_count(); ++owner) {
    for (const Part& part : parts[owner]) {
      const size_t size = part.count * SizeOf(dtype);
      const std::byte* partial = part.sources[0];
      if (!input_is_partial) {
        within.parts.push_back({part.sources, {round.scratch.Take(size)}, part.count});
        partial = within.parts.back().destinations[0];
      }
      if (owner != placement.self) {
        messages.Send(owner, {partial, size});
        continue;
      }
      Part& total = across.parts.emplace_back(Part{{}, part.destinations, part.count});
      for (int node = 0; node < placement.node_count(); ++node) {
        std::byte* const received = node == owner ? nullptr : round.scratch.Take(size);
        if (node != owner) messages.Receive(node, {received, size});
        total.sources.push_back(node == owner ? partial : received);
      }
    }
  }
  FERRY_RETURN_IF_ERROR(round.Run(std::move(within)));
  FERRY_RETURN_IF_ERROR(round.Transfer(messages));
  return round.Run(std::move(across));
}

Kernel ReduceLocally(const HostRound& round) {
  ReduceKernel kernel = IntoResults(round, round.collective.dtype);
  kernel.parts = {Cut(round, 0, round.buffers, 0, kMaxElements)};
  return kernel;
}

// Every node gets all partials, and combines them itself.
absl::Status ReduceInLogSteps(const HostRound& round) {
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
absl::Status ReduceOneWindow(const HostRound& round, int64_t begin, int64_t share) {
  const Placement& placement = round.placement;
  const int64_t width = SizeOf(round.collective.dtype);
  std::vector<std::vector<Part>> parts;
  for (int node = 0; node < placement.node_count(); ++node) {
    parts.push_back({Cut(round, 0, round.buffers, begin + node * share, share)});
  }
  Part& own = parts[placement.self][0];
  if (own.destinations.empty()) own.destinations = {round.scratch.Take(own.count * width)};
  FERRY_RETURN_IF_ERROR(ReduceAtOwners(round, parts));

  const int root_node = placement.NodeOf(round.collective.root);
  Messages results;
  CopyKernel spread;
  for (int distance = 1; distance < placement.node_count(); ++distance) {
    const int node = placement.Neighbour(distance);
    if (!round.collective.has_root() || node == root_node) {
      results.Send(node, Block(own.destinations[0], own.count * width));
    }
    const auto& [sources, destinations, count] = parts[node][0];
    if (!destinations.empty()) results.Receive(node, Block(destinations[0], count * width));
    if (destinations.size() > 1) {
      spread.sources.push_back(
          {destinations[0], {destinations.begin() + 1, destinations.end()}, count * width});
    }
  }
  FERRY_RETURN_IF_ERROR(round.Transfer(results));
  return round.Run(std::move(spread));
}

absl::Status ReduceAcrossNodes(const HostRound& round) {
  const int node_count = round.placement.node_count();
  const int64_t count = CountOf(round, 0);
  if (count * SizeOf(PartialDType(round)) <= kSmallPayloadBytes / node_count) {
    return ReduceInLogSteps(round);
  }
  const int64_t share =
      std::min(LongestPart(round, node_count), (count + node_count - 1) / node_count);
  for (int64_t begin = 0; begin < count; begin += share * node_count) {
    round.scratch.Recycle();
    FERRY_RETURN_IF_ERROR(ReduceOneWindow(round, begin, share));
  }
  return absl::OkStatus();
}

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

  for (int64_t begin = 0; begin < count; begin += longest) {
    round.scratch.Recycle();
    std::vector<std::vector<Part>> parts;
    for (int node = 0; node < placement.node_count(); ++node) {
      parts.push_back(CutForRanks(round, node, begin, longest));
    }
    FERRY_RETURN_IF_ERROR(ReduceAtOwners(round, parts));
  }
  return absl::OkStatus();
}

}  // namespace

const HostAlgorithm kHostReduce = {ReduceLocally, ReduceAcrossNodes};
const HostAlgorithm kHostReduceScatter = {ReduceScatterLocally, ReduceScatterAcrossNodes};

}  // namespace ferry::server
