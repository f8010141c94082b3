#include "server/weights/fetch/relay_fill.h"

#include "server/runtime/log.h"
#include "server/weights/relay/relay_source.h"

namespace ferry::server {
namespace {

v1::CatalogRequest::FindParent RequestFor(const v1::Member& self, const RelayedCopy& copy,
                                          v1::CatalogRequest::FindParent request) {
  request.set_copy_id(Raw(copy.identity().copy_id));
  request.set_block_count(copy.block_count());
  *request.mutable_asker()->mutable_member() = self;
  request.mutable_asker()->set_fill_id(copy.fill_id());
  return request;
}

}  // namespace

RelayFill::RelayFill(const SourceServices& services, const RelayedCopies& copies,
                     std::shared_ptr<RelayedCopy> copy, v1::CatalogRequest::FindParent wishes)
    : services_(services),
      copies_(copies),
      copy_(std::move(copy)),
      search_(RequestFor(services.peers.cluster().self(), *copy_, std::move(wishes))) {}

std::optional<v1::Parent> RelayFill::NextParent(const std::stop_token& stop) {
  std::optional<v1::CatalogRequest> request = search_.request();
  if (!request) return search_.Next(absl::UnavailableError("the coordinator was not asked"));
  // A failed relay has taken up to half the peer timeout already.
  const Peers& peers = services_.peers;
  return search_.Next(peers.AskCoordinator(ForCatalog(*std::move(request)), stop,
                                           peers.cluster().peer_timeout() / 4));
}

bool RelayFill::TakeFrom(const v1::Parent& parent, const std::optional<v1::Member>& holder,
                         const CachedCopy* base, std::atomic<int64_t>& received_bytes,
                         const std::stop_token& stop) {
  const absl::Status taken = TakeFromRelay(
      {services_, copies_, parent.relay(), holder, *copy_, base == nullptr ? ShardId{} : base->id(),
       base == nullptr ? nullptr : base->storage->data, received_bytes},
      stop);
  if (taken.ok() || stop.stop_requested()) return taken.ok();
  if (absl::IsAborted(taken)) search_.WantNoParent();
  const RelayedCopy::Identity& identity = copy_->identity();
  const std::string& relay = parent.relay().member().name();
  Log(Severity::kInfo,
      absl::StrFormat("leaving relay %s, with %s of %s to go: %s", Quote(relay),
                      FormatSize(copy_->missing_bytes()), identity.name.ToString(identity.version),
                      Printable(taken.message(), 512)),
      {{"event", "relay_left"}, {"peer", relay}});
  return false;
}

}  // namespace ferry::server
