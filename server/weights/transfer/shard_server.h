#pragma once

#include <array>
#include <atomic>
#include <map>
#include <memory>

#include "core/mutex.h"
#include "server/runtime/lru_cache.h"
#include "server/runtime/work_queue.h"
#include "server/weights/store/shard_store.h"
#include "server/weights/transfer/link.h"

namespace ferry::server {

// Sends this node's shards to other daemons; SessionRequest in peer_weights.proto has the steps.
// Any thread may use it.
class ShardServer {
 public:
  ShardServer(Cluster& cluster, ShardStore& store, EventLoop& loop, BlockingPool& blocking,
              LinkPool& link_pool, int64_t memo_bytes)
      : cluster_(cluster),
        store_(store),
        loop_(loop),
        blocking_(blocking),
        link_pool_(link_pool),
        read_requests_(64, memo_bytes),
        turns_(blocking, kMostRequestsAtOnce),
        closing_(blocking) {}

  // Does not block.
  void Serve(const v1::SessionRequest& request, WeightsReply reply);

  int64_t sent_bytes() const { return sent_bytes_; }
  bool IsBusy();

  // Ends all sessions, and admits no more.
  void Stop();

 private:
  // Further requests wait in a queue, with no thread or link. This bounds staging memory and
  // threads.
  static constexpr int kMostRequestsAtOnce = 8;

  struct Session {
    PinnedShards pins;
    v1::Member reader;
    std::atomic<int64_t>& sent_to_reader;
    EventLoop::Timer deadline;
    std::stop_source closed;
    std::array<Future<absl::StatusOr<Link>>, kMaxLanes> links;
    // Guarded by ShardServer::mutex_. Link requests wait here until the first pull has its turn.
    bool has_had_turn = false;
    std::vector<std::pair<v1::SessionRequest::Link, WeightsReply>> early_links;
  };
  struct ParsedRequest : ReadRequest {
    int64_t footprint() const { return std::ssize(tiles) * int64_t{sizeof(Tile)}; }
  };
  struct Work {
    std::shared_ptr<const ReadRequest> read_request;
    CurrentSources sources;
  };

  absl::StatusOr<v1::WeightsResponse> Open(uint64_t id, const v1::SessionRequest::Pin& request);
  void CloseSoon(uint64_t id);
  void Close(uint64_t id);
  void KeepAsBase(uint64_t id, uint64_t spec_id);
  absl::StatusOr<v1::WeightsResponse> TakeTurn(Session& session, const v1::SessionRequest& request);
  absl::StatusOr<v1::WeightsResponse> OpenLink(uint64_t id, const Session& session,
                                               const v1::SessionRequest::Link& request);
  absl::StatusOr<Work> Prepare(const Session& session, const std::string& read_request);
  absl::StatusOr<v1::WeightsResponse> Measure(const Session& session,
                                              const std::string& read_request);
  absl::Status Pull(const Session& session, const v1::SessionRequest::Pull& request);

  Cluster& cluster_;
  ShardStore& store_;
  EventLoop& loop_;
  BlockingPool& blocking_;
  LinkPool& link_pool_;
  LruCache<ParsedRequest> read_requests_;
  WorkQueue turns_;
  const Strand closing_;
  std::atomic<int64_t> sent_bytes_ = 0;

  Mutex mutex_;
  std::map<uint64_t, std::shared_ptr<Session>> sessions_ ABSL_GUARDED_BY(mutex_);
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace ferry::server
