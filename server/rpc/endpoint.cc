#include "server/rpc/endpoint.h"

#include <chrono>

#include "core/limits.h"
#include "grpc/support/log.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/resource_quota.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "proto/grpc_health.pb.h"
#include "server/rpc/router.h"
#include "server/rpc/tls_sniffer.h"
#include "server/runtime/log.h"
#include "server/runtime/log_limiter.h"

namespace ferry::server {
namespace {

// Two, so that one client's large message does not hold up the others' small ones.
constexpr int kThreadCount = 2;

void ConfigureGrpcOnce() {
  static std::once_flag once;
  std::call_once(once, [] {
    gpr_set_log_function([](gpr_log_func_args* entry) {
      static LogLimiter& limiter = *new LogLimiter(/*burst=*/10);  // It logs each failed handshake.
      if (limiter.Allows() || IsLogged(Severity::kDebug)) LogWarning("gRPC: %s", entry->message);
    });
    grpc::EnableDefaultHealthCheckService(true);
    grpc::health::v1::HealthCheckRequest::descriptor();  // Links it in, for reflection.
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  });
}

using Acceptor = grpc::experimental::ExternalConnectionAcceptor;

std::shared_ptr<Acceptor> AddAcceptor(grpc::ServerBuilder& builder,
                                      std::shared_ptr<grpc::ServerCredentials> credentials) {
  return builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
      std::move(credentials));
}

void HandOver(UniqueFd connection, Acceptor& acceptor) {
  Acceptor::NewConnectionParameters accepted;
  accepted.fd = connection.release();
  acceptor.HandleNewConnection(&accepted);
}

// Refuses before gRPC has answered, since a client sends its token only after that.
bool MayGoWithoutTls(int connection, EndpointOptions::Callers callers) {
  using enum EndpointOptions::Callers;
  if (callers == kAll || (callers == kOfThisHost && IsFromThisHost(connection))) return true;
  if (static LogLimiter& limiter = *new LogLimiter(); limiter.Allows()) {
    LogWarning("refused a connection without TLS; give that caller %s",
               callers == kNone ? "this daemon's certificate authority"
                                : "the token, and a generated stub what `ferry ca` prints");
  }
  return false;
}

std::shared_ptr<grpc::ServerCredentials> TlsCredentials(const TlsKeys& keys,
                                                        bool admits_anonymous_clients) {
  grpc::SslServerCredentialsOptions tls(
      keys.ca.empty()            ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
      : admits_anonymous_clients ? GRPC_SSL_REQUEST_CLIENT_CERTIFICATE_AND_VERIFY
                                 : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  tls.pem_root_certs = keys.ca;
  tls.pem_key_cert_pairs = {{keys.key, keys.cert}};
  return grpc::SslServerCredentials(tls);
}

void SetLimits(grpc::ServerBuilder& builder, int64_t buffer_bytes) {
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  // The thread limit bounds the reflection service, which takes a thread for each open call.
  builder.SetResourceQuota(grpc::ResourceQuota().Resize(buffer_bytes).SetMaxThreads(32));
  // Clients ping to notice a frozen daemon.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 1000);
  // Close silent and abandoned connections, so that they do not hold descriptors.
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, 30'000);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, 120'000);
}

}  // namespace

Endpoint::Endpoint(Listener listener, const EndpointOptions& options, Budget& overhead,
                   const std::function<void(Router&)>& add_services)
    : listener_(std::move(listener)), without_tls_(options.without_tls) {
  ConfigureGrpcOnce();
  grpc::ServerBuilder builder;
  SetLimits(builder, overhead.limit());
  plain_acceptor_ = AddAcceptor(builder, grpc::InsecureServerCredentials());
  if (options.tls) {
    tls_acceptor_ =
        AddAcceptor(builder, TlsCredentials(*options.tls, options.admits_anonymous_clients));
  }
  const Gatekeeper gatekeeper = {options.token, options.tls && !options.tls->ca.empty()};
  if (options.token) {
    std::vector<decltype(gatekeeper.NewInterceptor())> interceptors;
    interceptors.push_back(gatekeeper.NewInterceptor());
    builder.experimental().SetInterceptorCreators(std::move(interceptors));
  }
  router_ = std::make_unique<Router>(builder, gatekeeper, overhead);
  add_services(*router_);
  server_ = builder.BuildAndStart();
}

Endpoint::~Endpoint() {
  listener_.reset();
  server_->Shutdown(std::chrono::system_clock::now() + std::chrono::milliseconds(200));
  router_->Stop();
  router_->Run();
  threads_.clear();
}

void Endpoint::Serve(EventLoop& loop) {
  router_->StartAccepting();
  const auto route = [plain = plain_acceptor_, tls = tls_acceptor_, callers = without_tls_](
                         UniqueFd connection, bool is_tls) {
    if (!is_tls && !MayGoWithoutTls(connection.get(), callers)) return;
    HandOver(std::move(connection), is_tls ? *tls : *plain);
  };
  listener_->Start(loop, [&loop, route, has_tls = tls_acceptor_ != nullptr](
                             UniqueFd connection, const absl::Status& refusal) {
    if (!refusal.ok()) return;
    has_tls ? SniffTls(std::move(connection), loop, route) : route(std::move(connection), false);
  });
  for (int i = 0; i < kThreadCount; ++i) threads_.emplace_back([this] { router_->Run(); });
}

void Endpoint::ReportHealth(const std::string& service, bool serving) {
  server_->GetHealthCheckService()->SetServingStatus(service, serving);
}

void Endpoint::ReportStopping() { server_->GetHealthCheckService()->Shutdown(); }

}  // namespace ferry::server
