#include "core/wire.h"
#include "proto/peer.grpc.pb.h"
#include "server/ops/node.h"
#include "server/rpc/router.h"
#include "server/rpc/services.h"

namespace ferry::server {

void AddPeerService(Router& router, Node& node) {
  router.AddUnary(
      router.AddService<v1::Peer>(), &v1::Peer::AsyncService::RequestCall,
      [&node](const grpc::ServerContext&, const v1::PeerRequest& request, PeerReply reply) {
        // In the response, where it keeps its ranks and cannot be taken for a lost connection.
        ServePeer(node, request,
                  [reply = std::move(reply)](absl::StatusOr<v1::PeerResponse> response) mutable {
                    if (response.ok()) return reply(std::move(response));
                    v1::PeerResponse failure;
                    *failure.mutable_error() = ToProto(response.status());
                    reply(std::move(failure));
                  });
      });
}

}  // namespace ferry::server
