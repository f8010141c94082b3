#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/server_interceptor.h"

namespace ferry::server {

// Decides who may make a call, before its request has been read.
struct Gatekeeper {
  // PermissionDenied unless the call carries the token, and has what its method needs.
  absl::Status Admit(const grpc::ServerContextBase& context, absl::string_view method) const;

  // Applies Admit() to the services that gRPC itself provides: health and reflection.
  std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface> NewInterceptor() const;

  std::optional<std::string> token;
  bool daemons_need_certificates = false;
};

// Empty if the caller sent none.
absl::string_view MetadataValue(const grpc::ServerContextBase& context, absl::string_view key);

}  // namespace ferry::server
