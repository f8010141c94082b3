#include "server/rpc/descriptor_server.h"

#include <sys/socket.h>

#include <cerrno>

#include "core/wire.h"
#include "proto/clients.pb.h"
#include "server/runtime/log.h"

namespace ferry::server {

absl::StatusOr<std::unique_ptr<DescriptorServer>> DescriptorServer::Start(const std::string& path,
                                                                          EventLoop& loop,
                                                                          ClientRegistry& clients) {
  FERRY_ASSIGN_OR_RETURN(UniqueFd listener, ListenForPackets(path));
  std::unique_ptr<DescriptorServer> server(
      new DescriptorServer(std::move(listener), loop, clients));
  FERRY_RETURN_IF_ERROR(server->Listen());
  return server;
}

absl::Status DescriptorServer::Listen() {
  return loop_.Watch(listener_.get(), [this] { Accept(); });
}

void DescriptorServer::Accept() {
  const auto connection = std::make_shared<Connection>();
  connection->socket =
      UniqueFd(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (connection->socket.valid()) {
    // On failure the socket closes, which tells the client.
    loop_.Watch(connection->socket.get(), [this, connection] { Answer(connection); }).IgnoreError();
  } else if (errno != EAGAIN) {
    // Out of descriptors, most likely. The listener stays readable, so pause and do not spin.
    LogWarning("%s", ErrnoError("cannot accept a local client").message());
    loop_.Unwatch(listener_.get());
    loop_.After(absl::Seconds(1), [this] { Listen().IgnoreError(); });
  }
}

void DescriptorServer::Answer(const std::shared_ptr<Connection>& connection) {
  absl::StatusOr<Packet> packet = ReceivePacket(connection->socket.get());
  if (!packet.ok()) return Drop(*connection, "its connection closed");
  const absl::StatusOr<UniqueFd> fd = Serve(connection, *std::move(packet));
  v1::DescriptorResponse response;
  *response.mutable_error() = ToProto(fd.status());
  if (!SendPacket(connection->socket.get(), response.SerializeAsString(), fd.ok() ? fd->get() : -1)
           .ok()) {
    Drop(*connection, "it stopped reading its descriptor socket");
  }
}

absl::StatusOr<UniqueFd> DescriptorServer::Serve(const std::shared_ptr<Connection>& connection,
                                                 Packet packet) {
  v1::DescriptorRequest request;
  const bool attached = connection->client != nullptr;
  if (!request.ParseFromString(packet.bytes) ||
      !(attached ? request.has_arena_id() : request.has_client_secret())) {
    return InvalidArgument("send a DescriptorRequest with client_secret once, then with arena_id");
  }
  if (attached) return connection->client->tensors().ExportArena(request.arena_id());

  FERRY_ASSIGN_OR_RETURN(const std::shared_ptr<Client> client,
                         clients_.Find(request.client_secret()));
  // The sockets alone would not do: forked workers hold them open after the trainer has died.
  if (packet.fd.valid()) {
    FERRY_RETURN_IF_ERROR(loop_.Watch(
        packet.fd.get(), [this, connection] { Drop(*connection, "its process died"); }));
    connection->process = std::move(packet.fd);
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
