#include "server/weights/fetch/assembly.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>

#include "core/os/secret.h"
#include "kernels/fp8/scaled_fp8_step.h"

namespace ferry::server {
namespace {

constexpr size_t kMostSuppliersAtOnce = 8;

// Calls `visit(the scale's offset in a copy)` for each of the leg's blocks, in order.
template <typename Visit>
void ForEachScale(const Leg& leg, Visit visit) {
  for (size_t i = 0; leg.order.scale_count > 0 && i < leg.landings.size(); ++i) {
    const Tile& tile = leg.order.tiles[i];
    if (tile.block == 0) continue;
    const TileShape blocks = tile.blocks();
    for (int64_t row = 0; row < blocks.rows; ++row) {
      for (int64_t column = 0; column < blocks.columns; ++column) {
        visit(leg.landings[i].scales.At(row, column).offset);
      }
    }
  }
}

std::vector<float> ScalesIn(const std::byte* copy, const Leg& leg) {
  std::vector<float> scales;
  if (copy == nullptr) return scales;
  ForEachScale(leg,
               [&](int64_t at) { scales.push_back(*reinterpret_cast<const float*>(copy + at)); });
  return scales;
}

absl::Span<float> ScalesOf(const Target::Buffer& buffer, std::byte* copy) {
  return {reinterpret_cast<float*>(copy + buffer.scales_offset),
          static_cast<size_t>(buffer.scale_count)};
}

absl::Status ForEachLeg(const std::vector<Leg>& legs, BlockingPool& threads,
                        const std::stop_token& stop,
                        absl::FunctionRef<absl::Status(const Leg&, const std::stop_token&)> work) {
  std::map<int, std::vector<const Leg*>> by_node;
  for (const Leg& leg : legs) by_node[leg.node].push_back(&leg);
  const uint64_t first = RandomId() / 2;  // Or all readers would ask the same nodes first.
  std::atomic<size_t> next = 0;
  const auto run = [&](int, const std::stop_token& ended) -> absl::Status {
    for (size_t i = next++; i < by_node.size(); i = next++) {
      const auto node = std::next(by_node.begin(), static_cast<int>((first + i) % by_node.size()));
      for (const Leg* leg : node->second) FERRY_RETURN_IF_ERROR(work(*leg, ended));
    }
    return absl::OkStatus();
  };
  return RunTogether(threads, static_cast<int>(std::min(by_node.size(), kMostSuppliersAtOnce)),
                     stop, run);
}

absl::Status WriteScales(const Target& target, const std::vector<Leg>& legs,
                         const Suppliers& suppliers, std::byte* copy, BlockingPool& threads,
                         const std::stop_token& stop) {
  for (const Target::Buffer& buffer : target.buffers) std::ranges::fill(ScalesOf(buffer, copy), 0);
  std::mutex mutex;
  const auto measure = [&](const Leg& leg, const std::stop_token& ended) -> absl::Status {
    if (leg.order.scale_count == 0) return absl::OkStatus();
    FERRY_ASSIGN_OR_RETURN(const auto magnitudes, suppliers.at(leg.node)->Measure(leg, ended));
    const std::lock_guard lock(mutex);
    ForEachScale(leg, [&, next = magnitudes.begin()](int64_t at) mutable {
      auto& largest = *reinterpret_cast<float*>(copy + at);
      largest = std::max(largest, *next++);
    });
    return absl::OkStatus();
  };
  FERRY_RETURN_IF_ERROR(ForEachLeg(legs, threads, stop, measure));
  for (const Target::Buffer& buffer : target.buffers) {
    const absl::Span<float> scales = ScalesOf(buffer, copy);
    const size_t alike = buffer.cuts.empty() ? buffer.scales_per_matrix : 1;
    for (size_t i = 0; i < scales.size(); ++i) {
      scales[i] = i % alike == 0 ? ScaleFor(scales[i]) : scales[i - 1];
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<int64_t> Assemble(const Target& target, const std::vector<Leg>& legs,
                                 const Suppliers& suppliers, std::byte* copy, const std::byte* base,
                                 BlockingPool& threads, const std::stop_token& stop) {
  for (size_t i = 0; const Target::Buffer& buffer : target.buffers) {
    const Shape& shape = target.layout.ranks[0].buffers[i++].shape;
    if (!buffer.has_padding) continue;
    std::memset(copy + buffer.offset, 0, ElementCount(shape) * SizeOf(buffer.dtype));
  }
  FERRY_RETURN_IF_ERROR(WriteScales(target, legs, suppliers, copy, threads, stop));

  std::atomic<int64_t> received = 0;
  const auto deliver = [&](const Leg& leg, const std::stop_token& ended) -> absl::Status {
    const std::vector<float> scales = ScalesIn(copy, leg);
    const std::vector<float> base_scales = ScalesIn(base, leg);
    const Delivery delivery = {copy, base, StoreHintFor(target.size_bytes), {scales, base_scales}};
    FERRY_ASSIGN_OR_RETURN(const int64_t bytes,
                           suppliers.at(leg.node)->Deliver(leg, delivery, ended));
    received += bytes;
    return absl::OkStatus();
  };
  FERRY_RETURN_IF_ERROR(ForEachLeg(legs, threads, stop, deliver));
  return received.load();
}

}  // namespace ferry::server
