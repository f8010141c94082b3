#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "core/status.h"

namespace grpc {
class Server;
}

namespace ferry::server {

class Router;

struct EndpointOptions {
  std::string target;  // In gRPC's syntax.
  std::optional<std::string> token;
};

// One address on which the daemon serves gRPC, health and reflection included. Each has its own
// gRPC server, so that a call's origin is never inferred from a string.
class Endpoint {
 public:
  // Binds the address. Calls queue up until Serve().
  static absl::StatusOr<std::unique_ptr<Endpoint>> Bind(
      const EndpointOptions& options, const std::function<void(Router&)>& add_services);

  // Waits for calls in progress, so whatever holds their replies must have answered.
  ~Endpoint();

  void Serve();

  // For health checks that name `service`.
  void ReportHealth(const std::string& service, bool serving);

  // Makes all health checks answer NOT_SERVING.
  void ReportStopping();

  int port() const { return port_; }

 private:
  Endpoint();

  int port_ = 0;
  std::unique_ptr<Router> router_;
  std::unique_ptr<grpc::Server> server_;
  std::vector<std::jthread> threads_;
};

}  // namespace ferry::server
