#include "server/weights/weights.h"

namespace ferry::server {
namespace {

// For each cache of layouts or plans, and four times as much for the records of idle copies.
int64_t MemoBytes(MemoryManager& memory) {
  return std::max(memory.host_budget().limit() / 64, 4 * kMiB);
}

}  // namespace

Weights::Weights(const Services& services, int64_t parcel_bytes)
    : loop_(services.loop),
      blocking_(services.blocking),
      peers_(services.cluster, std::bind_front(&Weights::Serve, this)),
      layouts_(peers_, MemoBytes(services.memory)),
      manifests_(peers_, loop_),
      copies_(services.memory, 4 * layouts_.memo_bytes()),
      shards_(peers_, layouts_, copies_, services.memory, services.threads, blocking_),
      sending_links_(services.new_transport, services.loop, blocking_),
      receiving_links_(services.new_transport, services.loop, blocking_),
      server_(services.cluster, shards_, services.loop, blocking_, sending_links_,
              layouts_.memo_bytes()),
      relay_server_(services.cluster, relayed_copies_, sending_links_, blocking_),
      fetcher_({peers_, shards_, blocking_, receiving_links_, services.threads.thread_count()},
               services.loop, layouts_, copies_, relayed_copies_, parcel_bytes),
      lookups_(blocking_) {
  services.memory.host_budget().EvictWith(
      {[this] { return shards_.bases().EvictableBytes() + copies_.EvictableBytes(); },
       [this] { return shards_.bases().EvictOne() || copies_.EvictOne(); }});
  services.cluster.OnAdmitted([this] { shards_.Rejoin(); });
  services.cluster.OnOwnTerm(std::bind_front(&Weights::OnOwnTerm, this));
}

void Weights::OnOwnTerm(const std::shared_ptr<Coordinator>& coordinator) {
  std::shared_ptr<CatalogService> next;
  if (coordinator != nullptr) {
    next = std::make_shared<CatalogService>(coordinator, peers_, layouts_, loop_, blocking_);
    next->Start();
  }
  MutexLock lock(mutex_);
  const std::shared_ptr<CatalogService> last = std::exchange(catalog_, next);
  lock.unlock();
  if (last != nullptr) last->Stop();
}

std::shared_ptr<CatalogService> Weights::catalog() {
  const MutexLock lock(mutex_);
  return catalog_;
}

void Weights::Serve(const v1::WeightsRequest& request, WeightsReply reply) {
  if (request.has_session()) return server_.Serve(request.session(), std::move(reply));
  if (request.has_relay()) return relay_server_.Serve(request.relay(), std::move(reply));
  if (request.has_catalog()) {
    if (const auto own = catalog()) return own->Serve(request.catalog(), std::move(reply));
    return reply(absl::UnavailableError("that daemon is not the coordinator"));
  }
  auto serve = [this, request, reply = std::move(reply)]() mutable {
    reply(ServeAsHolder(request));
  };
  const bool may_block = request.has_update() || request.has_digest();
  may_block ? blocking_.Run(std::move(serve)) : lookups_.Run(std::move(serve));
}

absl::StatusOr<v1::WeightsResponse> Weights::ServeAsHolder(const v1::WeightsRequest& request) {
  if (request.has_update()) return Hear(request.update());
  if (request.has_manifest()) {
    manifests_.PassOn(request.manifest());
    return v1::WeightsResponse();
  }
  if (request.has_digest()) return shards_.Digest(request.digest());
  if (request.has_list_copies()) return copies_.Offer(VersionId{request.list_copies()});
  return layouts_.Serve(request.layout_id());
}

absl::StatusOr<v1::WeightsResponse> Weights::Hear(v1::CatalogUpdate update) {
  if (IsBrief(update.committed())) {
    const ManifestPointer whole = manifests_.Await(update.committed());
    if (whole == nullptr) {
      v1::WeightsResponse response;
      response.set_needs_manifest(true);
      return response;
    }
    *update.mutable_committed() = *whole;
  }
  FERRY_RETURN_IF_ERROR(peers_.cluster().CheckTerm(update.term()));
  manifests_.PassOn(update.committed());
  return shards_.Hear(update);
}

v1::NodeStatus::Weights Weights::Describe() {
  v1::NodeStatus::Weights status;
  shards_.Describe(status);
  copies_.Describe(status);
  relayed_copies_.Describe(status);
  status.set_sent_bytes(server_.sent_bytes() + relay_server_.sent_bytes());
  return status;
}

void Weights::Stop() {
  shards_.Stop();
  server_.Stop();
  relay_server_.Stop();
}

}  // namespace ferry::server
