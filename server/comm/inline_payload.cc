#include "server/comm/inline_payload.h"

#include <algorithm>

#include "server/comm/node_exchange.h"

namespace ferry::server {
namespace {

using enum Collective::Kind;

bool Gathers(const Collective& collective) {
  return collective.kind == kAllGather || collective.kind == kAllGatherShared;
}

bool HasOneInputForAll(const CallSignature& signature) {
  return signature.ok() && signature->backend == Backend::kGloo &&
         (Gathers(*signature) || signature->kind == kAllReduce || signature->kind == kReduce ||
          signature->kind == kBroadcast);
}

// Of a rank on another node, going by the buffers of one here. Nullopt if it has none.
std::optional<size_t> InputSize(const Collective& collective, int rank, const RankBuffers& local) {
  if (Gathers(collective)) return local.outputs[rank].size();
  if (collective.kind != kBroadcast) return local.inputs[0].size();
  return rank == collective.root ? std::optional(local.outputs[0].size()) : std::nullopt;
}

}  // namespace

std::optional<InlinePayload> InlinePayloadOf(const Placement& placement,
                                             absl::Span<const CallSignature> signatures,
                                             absl::Span<const RankBuffers> buffers) {
  if (placement.node_count() == 1 || signatures.empty() ||
      !std::ranges::all_of(signatures, HasOneInputForAll)) {
    return std::nullopt;
  }
  // Inline, every node gets every input. Among many nodes, only a gather needs that anyway.
  const bool sends_more = !Gathers(*signatures[0]) && placement.node_count() > 2;
  const size_t largest = LargestInlinePayload(placement) / (sends_more ? 4 : 1);
  InlinePayload payload;
  size_t size = 0;
  for (const RankBuffers& local : buffers) {
    for (const Block input : local.inputs) {
      size += input.size();
      if (local.is_being_staged() || size > largest) return std::nullopt;
      payload.emplace_back(reinterpret_cast<const char*>(input.data()), input.size());
    }
  }
  return payload;
}

absl::StatusOr<std::vector<RankBuffers>> UnpackInlinePayloads(
    const Placement& placement, const Collective& collective, std::vector<RankBuffers> buffers,
    absl::Span<const absl::string_view> payloads) {
  std::vector<RankBuffers> all(placement.size);
  for (int distance = 1; distance < placement.node_count(); ++distance) {
    const int node = placement.Neighbour(distance);
    const Block bytes(BytesOf(const_cast<char*>(payloads[node].data())), payloads[node].size());
    size_t used = 0;
    for (const int rank : placement.ranks[node]) {
      const std::optional<size_t> size = InputSize(collective, rank, buffers[0]);
      if (size && used + *size <= bytes.size()) all[rank].inputs = {bytes.subspan(used, *size)};
      used += size.value_or(0);
    }
    if (used != bytes.size()) return absl::DataLossError("a peer sent inputs of another length");
  }
  for (size_t i = 0; i < buffers.size(); ++i)
    all[placement.local_ranks()[i]] = std::move(buffers[i]);
  return all;
}

}  // namespace ferry::server
