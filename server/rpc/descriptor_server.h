#pragma once

#include <memory>
#include <string>

#include "core/os/unique_fd.h"
#include "core/os/unix_socket.h"
#include "server/exec/client_registry.h"
#include "server/rpc/listener.h"
#include "server/rpc/ring_server.h"
#include "server/runtime/event_loop.h"

namespace ferry::server {

// The socket over which local clients get their arenas and rings, and by which the daemon watches
// their processes; see DescriptorRequest in clients.proto. It runs on the event loop, which must be
// stopped before this is destroyed.
class DescriptorServer {
 public:
  DescriptorServer(Listener listener, EventLoop& loop, ClientRegistry& clients, RingServer& rings);

 private:
  struct Connection {
    UniqueFd socket;
    UniqueFd process;
    std::shared_ptr<Client> client;
    std::shared_ptr<void> keep_active;
  };

  void Accept(UniqueFd socket, const absl::Status& refusal);
  void Answer(const std::shared_ptr<Connection>& connection);
  absl::StatusOr<UniqueFd> Serve(const std::shared_ptr<Connection>& connection,
                                 const v1::DescriptorRequest& request, UniqueFd process);
  absl::Status MakeRing(Connection& connection, const std::string& client_secret);
  void Drop(Connection& connection, const std::string& cause);

  Listener listener_;
  EventLoop& loop_;
  ClientRegistry& clients_;
  RingServer& rings_;
};

}  // namespace ferry::server
