#include "server/comm/host/host_round.h"

#include <algorithm>

namespace ferry::server {

std::byte* Scratch::Take(int64_t size) {
  if (taken_ == buffers_.size()) buffers_.emplace_back();
  std::vector<std::byte>& buffer = buffers_[taken_++];
  if (std::ssize(buffer) < size) buffer = std::vector<std::byte>(size);
  return buffer.data();
}

void Messages::Send(int node, absl::Span<const std::byte> block) {
  if (!block.empty()) sends.push_back({node, block.data(), std::ssize(block)});
}

void Messages::Receive(int node, Block block) {
  if (!block.empty()) receives.push_back({node, block.data(), std::ssize(block)});
}

absl::Status HostRound::Transfer(const Messages& messages) const {
  return transport->Transfer(tag, messages.sends, messages.receives, kNoTimeout);
}

std::future<absl::Status> HostRound::Launch(Kernel kernel) const {
  std::promise<absl::Status> promise;
  std::future<absl::Status> outcome = promise.get_future();
  queue.Launch(std::move(kernel), stop,
               [promise = std::move(promise)](absl::Status status) mutable {
                 promise.set_value(std::move(status));
               });
  return outcome;
}

// Bruck's algorithm, in a buffer that holds the nodes' blocks in ring order from this node on. Each
// step doubles how many of them are filled.
absl::StatusOr<std::vector<std::byte*>> HostRound::ShareAmongNodes(
    const std::vector<int64_t>& sizes, absl::FunctionRef<absl::Status(std::byte*)> fill) const {
  const int node_count = placement.node_count();
  std::vector<int64_t> starts = {0};
  for (int distance = 0; distance < node_count; ++distance) {
    starts.push_back(starts.back() + sizes[placement.Neighbour(distance)]);
  }
  std::byte* const packed = scratch.Take(starts.back());
  FERRY_RETURN_IF_ERROR(fill(packed));
  for (int filled = 1; filled < node_count; filled *= 2) {
    const int count = std::min(filled, node_count - filled);
    Messages step;
    step.Send(placement.Neighbour(-filled), Block(packed, starts[count]));
    step.Receive(placement.Neighbour(filled),
                 Block(packed + starts[filled], starts[filled + count] - starts[filled]));
    FERRY_RETURN_IF_ERROR(Transfer(step));
  }
  std::vector<std::byte*> blocks(node_count);
  for (int distance = 0; distance < node_count; ++distance) {
    blocks[placement.Neighbour(distance)] = packed + starts[distance];
  }
  return blocks;
}

}  // namespace ferry::server
