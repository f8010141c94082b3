#include "server/server.h"

#include "absl/strings/str_cat.h"
#include "core/text.h"
#include "server/rpc/services.h"

namespace ferry::server {
namespace {

absl::Status CheckOptions(const ServerOptions& options) {
  if (options.token && options.insecure) {
    return InvalidArgument("--token_file and --insecure contradict each other; give one");
  }
  if (options.listen && !options.token && !options.insecure) {
    return InvalidArgument("--listen %s needs --token_file, or --insecure to let anyone in",
                           options.listen->ToString());
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const ServerOptions& options) {
  FERRY_RETURN_IF_ERROR(CheckOptions(options));
  std::unique_ptr<Server> server(new Server());
  FERRY_RETURN_IF_ERROR(server->Bind(options));
  for (const auto& endpoint : server->endpoints_) endpoint->Serve();
  return server;
}

Server::~Server() {
  for (const auto& endpoint : endpoints_) endpoint->ReportStopping();
}

absl::Status Server::Bind(const ServerOptions& options) {
  FERRY_ASSIGN_OR_RETURN(socket_lock_, SocketLock::Acquire(options.socket));
  const auto add_services = [](Router& router) { AddPlannerService(router); };

  auto local = Endpoint::Bind({.target = GrpcTargetOfSocket(options.socket)}, add_services);
  FERRY_RETURN_IF_ERROR(Annotate(local.status(), absl::StrCat("--socket ", Quote(options.socket))));
  endpoints_.push_back(*std::move(local));
  if (!options.listen) return absl::OkStatus();

  auto tcp =
      Endpoint::Bind({.target = options.listen->ToString(), .token = options.token}, add_services);
  FERRY_RETURN_IF_ERROR(Annotate(tcp.status(), "--listen " + options.listen->ToString()));
  listen_address_ = {options.listen->host, (*tcp)->port()};
  endpoints_.push_back(*std::move(tcp));
  return absl::OkStatus();
}

}  // namespace ferry::server
