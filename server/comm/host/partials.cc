#include "server/comm/host/partials.h"

#include <algorithm>
#include <array>
#include <optional>

namespace ferry::server::host {
namespace {

// A step's outgoing partials take at most kStepBytes, and so do its incoming ones. A part larger
// than kLargestPartBytes would not fit in the CPU cache.
constexpr int64_t kStepBytes = 8 * kMiB;
constexpr int64_t kLargestPartBytes = 1 * kMiB;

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

void ReduceAtOwners(const HostRound& round, const std::vector<std::vector<Part>>& parts,
                    Window& window) {
  const Placement& placement = round.placement;
  const DType dtype = PartialDType(round);
  const bool input_is_partial = round.buffers.size() == 1 && dtype == round.collective.dtype;
  ReduceKernel& within = window.within = IntoPartials(round);
  ReduceKernel& across = window.across = IntoResults(round, dtype);
  Messages& messages = window.partials;
  for (int owner = 0; owner < placement.node_count(); ++owner) {
    for (const Part& part : parts[owner]) {
      const size_t size = part.count * SizeOf(dtype);
      const std::byte* partial = part.sources[0];
      if (!input_is_partial) {
        within.parts.push_back({part.sources, {window.scratch.Take(size)}, part.count});
        partial = within.parts.back().destinations[0];
      }
      if (owner != placement.self) {
        messages.Send(owner, {partial, size});
        continue;
      }
      Part& total = across.parts.emplace_back(Part{{}, part.destinations, part.count});
      for (int node = 0; node < placement.node_count(); ++node) {
        std::byte* const received = node == owner ? nullptr : window.scratch.Take(size);
        if (node != owner) messages.Receive(node, {received, size});
        total.sources.push_back(node == owner ? partial : received);
      }
    }
  }
}

absl::Status RunWindows(const HostRound& round, int64_t count,
                        absl::FunctionRef<void(int64_t index, Window&)> plan) {
  // In step s, window s runs its first stage, window s - 1 its second, and so on.
  constexpr int64_t kStages = 5;
  std::array<std::optional<Window>, kStages> windows;
  for (int64_t step = 0; step < count + kStages - 1; ++step) {
    const auto at_stage = [&](int64_t stage) {
      const int64_t index = step - stage;
      return index >= 0 && index < count ? &*windows[index % kStages] : nullptr;
    };
    if (step < count) {
      // The last stage needs no scratch.
      Scratch& scratch = round.window_scratch[step % round.window_scratch.size()];
      scratch.Recycle();
      plan(step, windows[step % kStages].emplace(Window{scratch}));
    }
    Messages messages;
    if (const Window* window = at_stage(1)) messages.Append(window->partials);
    if (const Window* window = at_stage(3)) messages.Append(window->results);
    absl::Status computed;
    const auto compute = [&] {
      if (Window* window = at_stage(2)) computed.Update(round.Run(std::move(window->across)));
      if (Window* window = at_stage(4)) computed.Update(round.Run(std::move(window->spread)));
      if (Window* window = at_stage(0)) {
        computed.Update(round.AwaitStaged(window->input_end));
        if (computed.ok()) computed = round.Run(std::move(window->within));
      }
    };
    FERRY_RETURN_IF_ERROR(round.Transfer(messages, compute));
    FERRY_RETURN_IF_ERROR(computed);
  }
  return absl::OkStatus();
}

}  // namespace ferry::server::host
