#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <vector>

#include "core/interval.h"
#include "core/mutex.h"
#include "proto/node.pb.h"
#include "server/memory/pool.h"
#include "server/runtime/ids.h"
#include "server/weights/common/instant.h"
#include "server/weights/common/model_name.h"

namespace ferry::server {

// A copy as other nodes take it: flat bytes in *blocks*, each of which can be passed on as soon as
// it is here and verified. A *fill* is one job's work on the copy; it may change sources and
// resume. This does not keep the bytes alive, so no child can hold up an eviction. Any thread may
// use it.
class RelayedCopy {
 public:
  struct Identity {
    ModelName name;
    int64_t version = 0;
    uint64_t serial = 0;
    uint64_t spec_id = 0;
    ShardId copy_id = {};
    int64_t size = 0;
  };
  // Adds the bytes of each new block to `filled_bytes`.
  RelayedCopy(Identity identity, std::atomic<int64_t>& filled_bytes);

  const Identity& identity() const { return identity_; }
  uint64_t fill_id() const { return fill_id_; }

  int64_t block_bytes() const { return block_bytes_; }
  int block_count() const { return BlockAt(identity_.size - 1) + 1; }
  int BlockAt(int64_t offset) const { return static_cast<int>(offset / block_bytes_); }
  Interval BytesOf(int block) const;

  // Null before Attach(), and once the copy has been evicted or its fill has failed.
  std::shared_ptr<Storage> storage() const;
  bool Has(int block) const;
  int64_t missing_bytes() const;
  // Requires that the block is here. It covers the copy's id and the block's place.
  uint64_t ChecksumOf(int block) const;
  // One for each stretch. Requires that no block is missing.
  const std::vector<uint64_t>& checksums() const { return checksums_; }

  // For the fill.
  void Attach(const std::shared_ptr<Storage>& storage);
  // Hashes a missing block's bytes in the storage. Unless they differ from `expected`, the block is
  // here from now on, and its bytes must not change.
  bool Add(int block, std::optional<uint64_t> expected = std::nullopt);
  // Ends the waits of children. Does nothing once the copy is whole.
  void Abandon();
  void NoteFeed(std::vector<std::string> nodes, bool is_from_relay);

  // For a child: the block that was the `position`th to arrive, or nullopt at `deadline`.
  struct Arrival {
    int block = 0;
    Instant time;
  };
  absl::StatusOr<std::optional<Arrival>> AwaitArrival(size_t position, Instant deadline,
                                                      const std::stop_token& stop);

  bool IsFilling() const;
  v1::NodeStatus::Weights::Feed Describe() const;

  // The links between this node and the nearest one upstream that has a backlog; see lag_watch.h.
  std::atomic<int> hops_from_backlog = 0;

 private:
  const Identity identity_;
  const uint64_t fill_id_;
  const int64_t block_bytes_;
  std::atomic<int64_t>& filled_bytes_;
  std::vector<uint64_t> checksums_;

  mutable Mutex mutex_;
  std::condition_variable_any changed_;
  std::weak_ptr<Storage> storage_ ABSL_GUARDED_BY(mutex_);
  std::vector<bool> has_ ABSL_GUARDED_BY(mutex_);
  std::vector<Arrival> arrivals_ ABSL_GUARDED_BY(mutex_);
  int64_t missing_bytes_ ABSL_GUARDED_BY(mutex_);
  bool is_abandoned_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::string> feed_nodes_ ABSL_GUARDED_BY(mutex_);
  bool is_from_relay_ ABSL_GUARDED_BY(mutex_) = false;
};

// Finds this node's relayed copies, which their fills and then the cache own. Any thread may use
// it.
class RelayedCopies {
 public:
  // Null if this node is filling that copy already.
  std::shared_ptr<RelayedCopy> Start(RelayedCopy::Identity identity);
  // May be null.
  std::shared_ptr<RelayedCopy> Find(ShardId copy_id);

  // Of all fills so far. Their rate shows how fast this node is being fed.
  int64_t filled_bytes() const { return filled_bytes_; }
  void Describe(v1::NodeStatus::Weights& status);

 private:
  std::atomic<int64_t> filled_bytes_ = 0;
  Mutex mutex_;
  std::map<ShardId, std::weak_ptr<RelayedCopy>> copies_ ABSL_GUARDED_BY(mutex_);
};

// Unavailable.
absl::Status CopyGoneError();

}  // namespace ferry::server
