#include "server/weights/weights.h"

namespace ferry::server {

Weights::Weights(const Services& services, int64_t parcel_bytes)
    : blocking_(services.blocking),
      peers_(services.cluster, std::bind_front(&Weights::Serve, this)),
      layouts_(peers_),
      catalog_(peers_, layouts_, services.loop, blocking_),
      shards_(peers_, layouts_, services.memory, services.threads, blocking_),
      server_(services.cluster, shards_, services.loop, blocking_, services.new_transport),
      copies_(services.memory),
      fetcher_(
          {peers_, shards_, blocking_, services.new_transport, services.threads.thread_count()},
          layouts_, copies_, parcel_bytes) {
  services.memory.host_budget().EvictWith([this] { return copies_.EvictOne(); });
  services.cluster.OnAdmitted([this] { shards_.Reannounce(); });
}

void Weights::Serve(const v1::WeightsRequest& request, WeightsReply reply) {
  if (!request.has_catalog()) {
    return blocking_.Run(
        [this, request, reply = std::move(reply)]() mutable { reply(ServeAsHolder(request)); });
  }
  if (peers_.cluster().is_coordinator()) return catalog_.Serve(request.catalog(), std::move(reply));
  reply(absl::UnavailableError("that daemon is not the coordinator"));
}

absl::StatusOr<v1::WeightsResponse> Weights::ServeAsHolder(const v1::WeightsRequest& request) {
  if (request.has_session()) return server_.Serve(request.session());
  if (!request.has_verdict()) return layouts_.Serve(request.layout_id());
  copies_.Hear(request.verdict());
  shards_.Hear(request.verdict());
  return v1::WeightsResponse();
}

v1::NodeStatus::Weights Weights::Describe() {
  v1::NodeStatus::Weights status;
  shards_.Describe(status);
  copies_.Describe(status);
  status.set_sent_bytes(server_.sent_bytes());
  return status;
}

void Weights::Stop() {
  shards_.Stop();
  server_.Stop();
  catalog_.Stop();
}

}  // namespace ferry::server
