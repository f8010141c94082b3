#include "server/comm/host/partials.h"

#include <algorithm>

namespace ferry::server::host {
namespace {

// A step's outgoing partials take at most kStepBytes, and so do its incoming ones. A part larger
// than kLargestPartBytes would not fit in the CPU cache.
constexpr int64_t kStepBytes = 16 * kMiB;
constexpr int64_t kLargestPartBytes = 2 * kMiB;

}  // namespace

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

int64_t LongestPart(const HostRound& round, int64_t part_count) {
  const int64_t bytes = std::min(kLargestPartBytes, kStepBytes / part_count);
  return std::max<int64_t>(1, bytes / SizeOf(PartialDType(round)));
}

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

}  // namespace ferry::server::host
