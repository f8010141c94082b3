#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "core/os/tls.h"
#include "server/memory/budget.h"
#include "server/rpc/listener.h"

namespace grpc {
class Server;
namespace experimental {
class ExternalConnectionAcceptor;
}
}  // namespace grpc

namespace ferry::server {

class Router;

struct EndpointOptions {
  enum class Callers { kNone, kOfThisHost, kAll };

  std::optional<std::string> token;
  // With an authority, callers must show a certificate that it has signed.
  std::optional<TlsKeys> tls;
  bool admits_anonymous_clients = false;  // Only daemons need a certificate.
  Callers without_tls = Callers::kAll;    // Who may leave `tls` unused.
};

// One address on which the daemon serves gRPC, health and reflection included. Each has its own
// gRPC server, so that a call's origin is never inferred from a string.
class Endpoint {
 public:
  Endpoint(Listener listener, const EndpointOptions& options, Budget& overhead,
           const std::function<void(Router&)>& add_services);

  // Waits for calls in progress, so whatever holds their replies must have answered.
  ~Endpoint();

  // Starts accepting. Earlier connections wait in the listen backlog.
  void Serve(EventLoop& loop);

  // For health checks that name `service`.
  void ReportHealth(const std::string& service, bool serving);

  // Makes all health checks answer NOT_SERVING.
  void ReportStopping();

 private:
  std::optional<Listener> listener_;
  const EndpointOptions::Callers without_tls_;
  std::shared_ptr<grpc::experimental::ExternalConnectionAcceptor> plain_acceptor_;
  std::shared_ptr<grpc::experimental::ExternalConnectionAcceptor> tls_acceptor_;  // May be null.
  std::unique_ptr<Router> router_;
  std::unique_ptr<grpc::Server> server_;
  std::vector<std::jthread> threads_;
};

}  // namespace ferry::server
