#include "server/rpc/gatekeeper.h"

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "core/os/secret.h"
#include "grpc/grpc.h"

namespace ferry::server {
namespace {

namespace hooks = grpc::experimental;

class Bouncer : public hooks::Interceptor {
 public:
  Bouncer(const Gatekeeper& gatekeeper, hooks::ServerRpcInfo& call)
      : gatekeeper_(gatekeeper), call_(call) {}

  void Intercept(hooks::InterceptorBatchMethods* batch) override {
    if (batch->QueryInterceptionHookPoint(
            hooks::InterceptionHookPoints::POST_RECV_INITIAL_METADATA)) {
      grpc::ServerContextBase& context = *call_.server_context();
      if (const absl::Status refusal = gatekeeper_.Admit(context, call_.method()); !refusal.ok()) {
        // An interceptor cannot skip the handler, but cancelling discards the handler's reply.
        grpc_call_cancel_with_status(context.c_call(), GRPC_STATUS_PERMISSION_DENIED,
                                     std::string(refusal.message()).c_str(), nullptr);
      }
    }
    batch->Proceed();
  }

 private:
  const Gatekeeper& gatekeeper_;
  hooks::ServerRpcInfo& call_;
};

class BouncerFactory : public hooks::ServerInterceptorFactoryInterface {
 public:
  explicit BouncerFactory(Gatekeeper gatekeeper) : gatekeeper_(std::move(gatekeeper)) {}

  hooks::Interceptor* CreateServerInterceptor(hooks::ServerRpcInfo* call) override {
    return absl::StartsWith(call->method(), "/grpc.") ? new Bouncer(gatekeeper_, *call) : nullptr;
  }

 private:
  const Gatekeeper gatekeeper_;
};

}  // namespace

absl::Status Gatekeeper::Admit(const grpc::ServerContextBase& context,
                               absl::string_view method) const {
  absl::string_view offered = MetadataValue(context, kTokenKey);
  if (token && !(absl::ConsumePrefix(&offered, kTokenPrefix) && SecretsEqual(offered, *token))) {
    return absl::PermissionDeniedError(
        "the token is missing or wrong; send the one in the daemon's --token_file, as the metadata "
        "'authorization: Bearer TOKEN'");
  }
  if (daemons_need_certificates && absl::StartsWith(method, "/ferry.v1.Peer/") &&
      context.auth_context()->FindPropertyValues("x509_pem_cert").empty()) {
    return absl::PermissionDeniedError("a daemon needs a certificate; give it --tls_cert");
  }
  return absl::OkStatus();
}

std::unique_ptr<hooks::ServerInterceptorFactoryInterface> Gatekeeper::NewInterceptor() const {
  return std::make_unique<BouncerFactory>(*this);
}

absl::string_view MetadataValue(const grpc::ServerContextBase& context, absl::string_view key) {
  const auto entry = context.client_metadata().find(grpc::string_ref(key.data(), key.size()));
  if (entry == context.client_metadata().end()) return {};
  return {entry->second.data(), entry->second.size()};
}

}  // namespace ferry::server
