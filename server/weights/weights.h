#pragma once

#include "server/weights/catalog/catalog_service.h"
#include "server/weights/fetch/fetcher.h"
#include "server/weights/relay/relay_server.h"
#include "server/weights/store/manifest_relay.h"
#include "server/weights/transfer/shard_server.h"

namespace ferry::server {

// This daemon's parts in weight sync: holder, reader, relay, and perhaps coordinator.
// docs/architecture.md says how they fit together. Any thread may use it.
class Weights {
 public:
  struct Services {
    Cluster& cluster;
    EventLoop& loop;
    ThreadPool& threads;
    BlockingPool& blocking;
    MemoryManager& memory;
    TransportFactory new_transport;
  };
  Weights(const Services& services, int64_t parcel_bytes);

  const Peers& peers() const { return peers_; }
  LayoutStore& layouts() { return layouts_; }
  ShardStore& shards() { return shards_; }
  Fetcher& fetcher() { return fetcher_; }

  // Serves a daemon's request. Does not block.
  void Serve(const v1::WeightsRequest& request, WeightsReply reply);

  v1::NodeStatus::Weights Describe();
  // Null unless this daemon coordinates.
  std::shared_ptr<CatalogService> catalog();

  // Whether it is fetching a version, sending one, or writing one to the disk.
  bool IsBusy() {
    return fetcher_.is_busy() || server_.IsBusy() || relay_server_.IsBusy() || shards_.IsSaving();
  }

  // Ends whatever waits. Stop the threads next.
  void Stop();

 private:
  absl::StatusOr<v1::WeightsResponse> ServeAsHolder(const v1::WeightsRequest& request);
  absl::StatusOr<v1::WeightsResponse> Hear(v1::CatalogUpdate update);
  void OnOwnTerm(const std::shared_ptr<Coordinator>& coordinator);

  EventLoop& loop_;
  BlockingPool& blocking_;
  const Peers peers_;
  LayoutStore layouts_;
  ManifestRelay manifests_;
  RelayedCopies relayed_copies_;
  CopyCache copies_;
  ShardStore shards_;
  LinkPool sending_links_;
  LinkPool receiving_links_;
  ShardServer server_;
  RelayServer relay_server_;
  Fetcher fetcher_;
  const Strand lookups_;  // Many readers ask at once.

  Mutex mutex_;
  std::shared_ptr<CatalogService> catalog_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ferry::server
