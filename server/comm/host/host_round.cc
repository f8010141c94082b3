#include "server/comm/host/host_round.h"

#include <algorithm>
#include <atomic>
#include <thread>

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

void Messages::Append(const Messages& other) {
  sends.insert(sends.end(), other.sends.begin(), other.sends.end());
  receives.insert(receives.end(), other.receives.begin(), other.receives.end());
}

absl::Status HostRound::Transfer(const Messages& messages,
                                 absl::FunctionRef<void()> meanwhile) const {
  return transport->TransferWhile(tag, messages.sends, messages.receives, kNoTimeout, meanwhile);
}

// It polls, since the client that writes the count should not have to make a call for each part.
absl::Status HostRound::AwaitStaged(int64_t bytes) const {
  for (const RankBuffers& local : buffers) {
    if (!local.is_being_staged()) continue;
    const std::atomic_ref<int64_t> staged(*local.staged_bytes);
    const int64_t wanted = std::min(bytes, std::ssize(local.inputs[0]));
    while (staged.load(std::memory_order_acquire) < wanted) {
      if (stop.stop_requested()) return absl::CancelledError("stopped");
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
  return absl::OkStatus();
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
