#include "server/weights/fetch/assembly.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "core/mutex.h"
#include "core/os/secret.h"
#include "core/rounding.h"
#include "kernels/fp8/scaled_fp8_step.h"
#include "server/weights/relay/block_tracker.h"

namespace ferry::server {
namespace {

constexpr size_t kMostSourcesAtOnce = 8;

// Calls `visit(the scale's offset in a copy)` for each of the source plan's blocks, in order.
template <typename Visit>
void ForEachScale(const SourcePlan& source_plan, Visit visit) {
  for (size_t i = 0;
       source_plan.read_request.scale_count > 0 && i < source_plan.destinations.size(); ++i) {
    const Tile& tile = source_plan.read_request.tiles[i];
    if (tile.block == 0) continue;
    const TileShape blocks = tile.blocks();
    for (int64_t row = 0; row < blocks.rows; ++row) {
      for (int64_t column = 0; column < blocks.columns; ++column) {
        visit(source_plan.destinations[i].scales.At(row, column).offset);
      }
    }
  }
}

std::vector<float> ScalesIn(const std::byte* copy, const SourcePlan& source_plan) {
  std::vector<float> scales;
  if (copy == nullptr) return scales;
  ForEachScale(source_plan,
               [&](int64_t at) { scales.push_back(*reinterpret_cast<const float*>(copy + at)); });
  return scales;
}

absl::Status ForEachPlan(
    const std::vector<SourcePlan>& source_plans, const NodeSources& node_sources,
    BlockingPool& threads, const std::stop_token& stop,
    absl::FunctionRef<absl::Status(const SourcePlan&, const std::stop_token&)> work) {
  std::map<int, std::vector<const SourcePlan*>> by_node;
  for (const SourcePlan& source_plan : source_plans) {
    if (node_sources.contains(source_plan.node)) by_node[source_plan.node].push_back(&source_plan);
  }
  const uint64_t first = RandomId() / 2;  // Or all readers would ask the same nodes first.
  std::atomic<size_t> next = 0;
  const auto run = [&](int, const std::stop_token& ended) -> absl::Status {
    for (size_t i = next++; i < by_node.size(); i = next++) {
      const auto node = std::next(by_node.begin(), static_cast<int>((first + i) % by_node.size()));
      for (const SourcePlan* source_plan : node->second)
        FERRY_RETURN_IF_ERROR(work(*source_plan, ended));
    }
    return absl::OkStatus();
  };
  return RunTogether(threads, static_cast<int>(std::min(by_node.size(), kMostSourcesAtOnce)), stop,
                     run);
}

absl::Status WriteScales(const ResolvedSpec& resolved, const std::vector<SourcePlan>& source_plans,
                         const NodeSources& node_sources, std::byte* copy, BlockingPool& threads,
                         const std::stop_token& stop) {
  std::map<int64_t, std::vector<float>> largest;  // By the offset of a buffer's scales.
  for (const ResolvedSpec::Buffer& buffer : resolved.buffers) {
    if (buffer.scale_count > 0) largest[buffer.scales_offset].resize(buffer.scale_count);
  }
  Mutex mutex;
  const auto measure = [&](const SourcePlan& source_plan,
                           const std::stop_token& ended) -> absl::Status {
    if (source_plan.read_request.scale_count == 0) return absl::OkStatus();
    FERRY_ASSIGN_OR_RETURN(const auto magnitudes,
                           node_sources.at(source_plan.node)->Measure(source_plan, ended));
    const MutexLock lock(mutex);
    ForEachScale(source_plan, [&, next = magnitudes.begin()](int64_t at) mutable {
      auto& [offset, of_buffer] = *std::prev(largest.upper_bound(at));
      float& of_block = of_buffer[(at - offset) / sizeof(float)];
      of_block = std::max(of_block, *next++);
    });
    return absl::OkStatus();
  };
  FERRY_RETURN_IF_ERROR(ForEachPlan(source_plans, node_sources, threads, stop, measure));
  for (const ResolvedSpec::Buffer& buffer : resolved.buffers) {
    if (buffer.scale_count == 0) continue;
    std::vector<float>& scales = largest.at(buffer.scales_offset);
    const size_t alike = buffer.cuts.empty() ? buffer.scales_per_matrix : 1;
    for (size_t i = 0; i < scales.size(); ++i) {
      scales[i] = i % alike == 0 ? ScaleFor(scales[i]) : scales[i - 1];
    }
    std::memcpy(copy + buffer.scales_offset, scales.data(), scales.size() * sizeof(float));
  }
  return absl::OkStatus();
}

// Zeroes the buffers with padding, and the gaps between buffers, so that all nodes' copies are the
// same to the byte.
void ZeroWhatNoTileCovers(const ResolvedSpec& resolved, std::byte* copy,
                          const RelayedCopy* relayed) {
  const auto zero = [&](int64_t start, int64_t end) {
    for (int64_t next = end; start < end; start = next) {
      if (relayed != nullptr) next = std::min(end, relayed->BytesOf(relayed->BlockAt(start)).end);
      if (relayed == nullptr || !relayed->Has(relayed->BlockAt(start))) {
        std::memset(copy + start, 0, next - start);
      }
    }
  };
  for (size_t i = 0; const ResolvedSpec::Buffer& buffer : resolved.buffers) {
    const Shape& shape = resolved.layout.ranks[0].buffers[i++].shape;
    const int64_t end = buffer.offset + ElementCount(shape) * SizeOf(buffer.dtype);
    zero(buffer.has_padding ? buffer.offset : end, RoundUp(end, ResolvedSpec::kAlignment));
    const int64_t scales_end = buffer.scales_offset + buffer.scale_count * int64_t{sizeof(float)};
    zero(scales_end, RoundUp(scales_end, ResolvedSpec::kAlignment));
  }
}

}  // namespace

absl::Status Assemble(const ResolvedSpec& resolved, const std::vector<SourcePlan>& source_plans,
                      const NodeSources& node_sources, std::byte* copy, const std::byte* base,
                      RelayedCopy* relayed, std::atomic<int64_t>& received_bytes,
                      BlockingPool& threads, const std::stop_token& stop) {
  ZeroWhatNoTileCovers(resolved, copy, relayed);
  // Before the new scales are written, since the base may be the copy itself.
  std::map<const SourcePlan*, std::vector<float>> base_scales;
  for (const SourcePlan& source_plan : source_plans) {
    base_scales[&source_plan] = ScalesIn(base, source_plan);
  }
  FERRY_RETURN_IF_ERROR(WriteScales(resolved, source_plans, node_sources, copy, threads, stop));

  std::optional<BlockTracker> tracker;
  if (relayed != nullptr) tracker.emplace(*relayed, source_plans);
  const auto deliver = [&](const SourcePlan& source_plan,
                           const std::stop_token& ended) -> absl::Status {
    const std::vector<float> scales = ScalesIn(copy, source_plan);
    const Delivery delivery = {copy,
                               base,
                               StoreHintFor(resolved.size_bytes),
                               {scales, base_scales.at(&source_plan)},
                               received_bytes,
                               relayed != nullptr,
                               tracker ? tracker->NeededParcels(source_plan) : std::nullopt,
                               [&](const ReadRequest::Parcel& parcel) {
                                 if (tracker) tracker->OnDelivered(source_plan, parcel);
                               }};
    if (delivery.only_parcels && delivery.only_parcels->empty()) return absl::OkStatus();
    return node_sources.at(source_plan.node)->Deliver(source_plan, delivery, ended);
  };
  return ForEachPlan(source_plans, node_sources, threads, stop, deliver);
}

}  // namespace ferry::server
