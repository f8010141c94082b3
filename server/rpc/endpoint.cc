#include "server/rpc/endpoint.h"

#include <chrono>

#include "core/limits.h"
#include "grpc/support/log.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "proto/grpc_health.pb.h"
#include "server/rpc/router.h"
#include "server/runtime/log.h"

namespace ferry::server {
namespace {

// Two, so that one client's large message does not hold up the others' small ones.
constexpr int kThreadCount = 2;

void ConfigureGrpcOnce() {
  static std::once_flag once;
  std::call_once(once, [] {
    gpr_set_log_function([](gpr_log_func_args* entry) { LogWarning("gRPC: %s", entry->message); });
    grpc::EnableDefaultHealthCheckService(true);
    grpc::health::v1::HealthCheckRequest::descriptor();  // Links it in, for reflection.
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  });
}

}  // namespace

Endpoint::Endpoint() = default;

absl::StatusOr<std::unique_ptr<Endpoint>> Endpoint::Bind(
    const EndpointOptions& options, const std::function<void(Router&)>& add_services) {
  ConfigureGrpcOnce();
  std::unique_ptr<Endpoint> endpoint(new Endpoint());
  grpc::ServerBuilder builder;
  builder.AddListeningPort(options.target, grpc::InsecureServerCredentials(), &endpoint->port_);
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  // By default a second daemon would share the port, and get half of the calls.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  // Clients ping to notice a frozen daemon.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 1000);

  endpoint->router_ = std::make_unique<Router>(builder, options.token);
  add_services(*endpoint->router_);
  endpoint->server_ = builder.BuildAndStart();
  if (endpoint->server_ == nullptr) {
    return absl::UnavailableError("the address is in use, or is not one of this node's");
  }
  return endpoint;
}

Endpoint::~Endpoint() {
  if (server_ != nullptr) {
    server_->Shutdown(std::chrono::system_clock::now() + std::chrono::milliseconds(200));
  }
  router_->Stop();
  router_->Run();
  threads_.clear();
}

void Endpoint::Serve() {
  router_->StartAccepting();
  for (int i = 0; i < kThreadCount; ++i) threads_.emplace_back([this] { router_->Run(); });
}

void Endpoint::ReportHealth(const std::string& service, bool serving) {
  server_->GetHealthCheckService()->SetServingStatus(service, serving);
}

void Endpoint::ReportStopping() { server_->GetHealthCheckService()->Shutdown(); }

}  // namespace ferry::server
