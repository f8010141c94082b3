// Where one fetch gets its tiles from: memory on this node, or another daemon.
#pragma once

#include <atomic>
#include <memory>
#include <stop_token>
#include <vector>

#include "server/transport/transport.h"
#include "server/weights/common/peers.h"
#include "server/weights/store/shard_store.h"
#include "server/weights/transfer/link.h"
#include "server/weights/transfer/parcel.h"

namespace ferry::server {

// The copy that a source plan fills.
struct Delivery {
  std::byte* copy = nullptr;
  const std::byte* base = nullptr;  // To apply deltas to; see Unpacker.
  StoreHint hint = StoreHint::kCached;
  Scales scales;
  std::atomic<int64_t>& received_bytes;  // Raised by what comes over the network, also if it fails.
  bool is_relayed = false;
  // If set, only these parcels are wanted, and other nodes may be reading the bytes around them.
  std::optional<std::vector<uint32_t>> only_parcels;
  std::function<void(const ReadRequest::Parcel&)> on_delivered;  // Runs on any thread.
};

// For one thread at a time. Its methods block, and have stopped writing when they return.
class NodeSource {
 public:
  virtual ~NodeSource() = default;

  // OK once the source's shards are pinned.
  virtual absl::Status AwaitPinned(const std::stop_token& stop) = 0;

  // Whether the source has the bases, and expects deltas from them to be small. Blocks.
  virtual bool ExpectsDeltas(const std::stop_token& /*stop*/) { return false; }

  // See MeasureBlocks().
  virtual absl::StatusOr<std::vector<float>> Measure(const SourcePlan& source_plan,
                                                     const std::stop_token& stop) = 0;

  virtual absl::Status Deliver(const SourcePlan& source_plan, const Delivery& delivery,
                               const std::stop_token& stop) = 0;

  // The copy of this resolved spec is whole, so the pinned shards can be its next delta's base.
  virtual void OnCached(uint64_t /*spec_id*/) {}
};

struct SourceServices {
  const Peers& peers;
  ShardStore& store;
  BlockingPool& blocking;
  LinkPool& link_pool;
  int thread_count = 1;
};

// These two pin the holder's shards until the source is destroyed. If pinning fails, its methods
// return the error. `on_evicted` runs if a shard is dropped, or is evicted and cannot be spilled.
std::unique_ptr<NodeSource> NewLocalSource(const SourceServices& services,
                                           const v1::SessionRequest::Pin& pin,
                                           std::function<void()> on_evicted);
std::unique_ptr<NodeSource> NewRemoteSource(const SourceServices& services,
                                            const v1::Member& holder,
                                            const v1::SessionRequest::Pin& pin);

// Reads memory that the caller keeps alive.
std::unique_ptr<NodeSource> NewSiblingSource(const SourceServices& services, Sources sources);

}  // namespace ferry::server
