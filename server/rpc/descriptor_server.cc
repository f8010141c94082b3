#include "server/rpc/descriptor_server.h"

#include <sys/socket.h>

#include <cerrno>

#include "core/wire.h"
#include "proto/clients.pb.h"

namespace ferry::server {

namespace {

absl::Status Respond(int socket, const absl::Status& outcome, int fd = -1) {
  v1::DescriptorResponse response;
  *response.mutable_error() = ToProto(outcome);
  return SendPacket(socket, response.SerializeAsString(), fd);
}

}  // namespace

DescriptorServer::DescriptorServer(Listener listener, EventLoop& loop, ClientRegistry& clients,
                                   RingServer& rings)
    : listener_(std::move(listener)), loop_(loop), clients_(clients), rings_(rings) {
  listener_.Start(loop, std::bind_front(&DescriptorServer::Accept, this));
}

void DescriptorServer::Accept(UniqueFd socket, const absl::Status& refusal) {
  if (!refusal.ok()) return Respond(socket.get(), refusal).IgnoreError();
  const auto connection = std::make_shared<Connection>();
  connection->socket = std::move(socket);
  // On failure the socket closes, which tells the client.
  loop_.Watch(connection->socket.get(), [this, connection] { Answer(connection); }).IgnoreError();
}

void DescriptorServer::Answer(const std::shared_ptr<Connection>& connection) {
  absl::StatusOr<Packet> packet = ReceivePacket(connection->socket.get());
  if (!packet.ok()) return Drop(*connection, "its connection closed");
  v1::DescriptorRequest request;
  if (!request.ParseFromString(packet->bytes)) request.Clear();
  absl::StatusOr<UniqueFd> fd;
  if (request.has_ring_client_secret() && connection->client == nullptr) {
    const absl::Status made = MakeRing(*connection, request.ring_client_secret());
    if (made.ok()) return;
    fd = made;
  } else {
    fd = Serve(connection, request, std::move(packet->fd));
  }
  if (!Respond(connection->socket.get(), fd.status(), fd.ok() ? fd->get() : -1).ok()) {
    Drop(*connection, "it stopped reading its descriptor socket");
  }
}

absl::Status DescriptorServer::MakeRing(Connection& connection, const std::string& client_secret) {
  FERRY_ASSIGN_OR_RETURN(std::shared_ptr<Client> client, clients_.Find(client_secret));
  FERRY_ASSIGN_OR_RETURN(const UniqueFd memory, Ring::NewMemory());
  FERRY_ASSIGN_OR_RETURN(Ring ring,
                         Ring::Open(memory.get(), connection.socket, Ring::End::kDaemon));
  loop_.Unwatch(ring.socket());
  if (Respond(ring.socket(), absl::OkStatus(), memory.get()).ok()) {
    rings_.Serve(std::move(ring), std::move(client));
  }
  return absl::OkStatus();
}

absl::StatusOr<UniqueFd> DescriptorServer::Serve(const std::shared_ptr<Connection>& connection,
                                                 const v1::DescriptorRequest& request,
                                                 UniqueFd process) {
  const bool attached = connection->client != nullptr;
  if (!(attached ? request.has_arena_id() : request.has_client_secret())) {
    return InvalidArgument("send a DescriptorRequest with client_secret once, then with arena_id");
  }
  if (attached) return connection->client->tensors().ExportArena(request.arena_id());

  FERRY_ASSIGN_OR_RETURN(const std::shared_ptr<Client> client,
                         clients_.Find(request.client_secret()));
  // Watch the process too: forked workers keep the sockets open after the trainer has died.
  if (process.valid()) {
    FERRY_RETURN_IF_ERROR(
        loop_.Watch(process.get(), [this, connection] { Drop(*connection, "its process died"); }));
    connection->process = std::move(process);
  }
  connection->client = client;
  connection->keep_active = client->KeepActive();
  return UniqueFd();
}

void DescriptorServer::Drop(Connection& connection, const std::string& cause) {
  if (connection.client != nullptr) clients_.End(*connection.client, cause);
  if (connection.process.valid()) loop_.Unwatch(connection.process.get());
  loop_.Unwatch(connection.socket.get());
}

}  // namespace ferry::server
