// What the host communicator's algorithms share.
#pragma once

#include <array>
#include <cstddef>
#include <future>
#include <stop_token>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/limits.h"
#include "server/comm/communicator.h"
#include "server/comm/placement.h"
#include "server/device/device.h"
#include "server/transport/transport.h"

namespace ferry::server {

// Up to this many bytes in all, the number of messages matters more than an extra copy.
inline constexpr int64_t kSmallPayloadBytes = 256 * kKiB;

// A group's temporary buffers. They are reused across steps and collectives, which mostly need the
// same sizes, to avoid page faults.
class Scratch {
 public:
  // Valid until Recycle().
  std::byte* Take(int64_t size);
  void Recycle() { taken_ = 0; }

 private:
  std::vector<std::vector<std::byte>> buffers_;
  size_t taken_ = 0;
};

// The messages of one step.
struct Messages {
  // Sender and receiver both skip empty blocks.
  void Send(int node, absl::Span<const std::byte> block);
  void Receive(int node, Block block);
  void Append(const Messages& other);

  std::vector<Transport::Send> sends;
  std::vector<Transport::Receive> receives;
};

// One collective, on one node.
struct HostRound {
  // Blocks until all have been sent and received, and calls `meanwhile` once they have started.
  absl::Status Transfer(
      const Messages& messages, absl::FunctionRef<void()> meanwhile = [] {}) const;

  // Blocks until the local ranks have staged this many leading bytes of their inputs, or all.
  absl::Status AwaitStaged(int64_t bytes = INT64_MAX) const;

  // Blocks until the kernel has ended.
  absl::Status Run(Kernel kernel) const { return Launch(std::move(kernel)).get(); }

  // Always await the result, even after an error: no kernel may write once the op has failed.
  std::future<absl::Status> Launch(Kernel kernel) const;

  // Gives every node a copy of each node's block, in log2(nodes) steps. `fill` writes this node's.
  // Returns where the blocks are, by node.
  absl::StatusOr<std::vector<std::byte*>> ShareAmongNodes(
      const std::vector<int64_t>& sizes, absl::FunctionRef<absl::Status(std::byte*)> fill) const;

  const Collective& collective;
  const Placement& placement;
  std::vector<RankBuffers> buffers;  // By local rank.
  Queue& queue;
  Transport* transport;  // Null if there is only one node.
  Scratch& scratch;
  std::array<Scratch, 4>& window_scratch;  // For the windows of a reduction that are under way.
  uint64_t tag;
  std::stop_token stop;
};

// How a kind of collective runs.
struct HostAlgorithm {
  Kernel (*on_one_node)(const HostRound&);
  absl::Status (*across_nodes)(const HostRound&);  // Blocks.
};

}  // namespace ferry::server
