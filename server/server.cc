#include "server/server.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <climits>

#include "core/status.h"
#include "core/text.h"
#include "server/memory/host_memory.h"
#include "server/node_parts.h"
#include "server/rpc/daemon_keys.h"
#include "server/rpc/descriptor_server.h"
#include "server/rpc/endpoint.h"
#include "server/rpc/grpc_peer_control.h"
#include "server/rpc/ring_server.h"
#include "server/rpc/services.h"
#include "server/runtime/log.h"
#include "server/socket_lock.h"
#include "server/transport/gloo_transport.h"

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
  if (!options.listen && (options.join || !options.advertise.empty())) {
    return InvalidArgument(
        "--join and --advertise need --listen, where the other daemons can reach this one");
  }
  if (options.tls_anonymous_clients && options.tls.ca.empty()) {
    return InvalidArgument("--tls_anonymous_clients needs --tls_ca, which vouches for the daemons");
  }
  if (options.parcel_size < kMinParcelBytes || options.parcel_size > kMaxParcelBytes ||
      options.parcel_size % kMinParcelBytes != 0) {
    return InvalidArgument("--parcel_size is %d bytes; give a multiple of %d, up to %s",
                           options.parcel_size, kMinParcelBytes, FormatSize(kMaxParcelBytes));
  }
  return CheckName("--node_name", options.node_name);
}

std::string HostName() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), name.size() - 1);
  return Printable(name.data(), name.size());
}

void FillInDefaults(ServerOptions& options) {
  if (options.node_name.empty()) options.node_name = HostName();
  if (options.advertise.empty()) {
    options.advertise =
        options.listen && !options.listen->IsWildcard() ? options.listen->host : HostName();
  }
  const int64_t usable = UsableMemory();
  options.memory_limit = options.memory_limit.value_or(usable / 2);
  if (*options.memory_limit > usable) {
    LogWarning("--memory_limit is %s, but this process may use only %s, and may be killed for more",
               FormatSize(*options.memory_limit), FormatSize(usable));
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(ServerOptions options) {
  FERRY_RETURN_IF_ERROR(CheckOptions(options));
  FillInDefaults(options);
  std::optional<TlsKeys> tls;
  if (options.listen && !options.tls.empty()) {
    FERRY_ASSIGN_OR_RETURN(tls, LoadDaemonKeys(options.tls));
  }
  FERRY_ASSIGN_OR_RETURN(std::unique_ptr<EventLoop> loop, EventLoop::Start());
  std::unique_ptr<Server> server(new Server());
  server->peers_ = std::make_unique<GrpcPeerControl>(options.token, tls);
  // Weights have a Gloo thread of their own, so that no collective waits behind a model.
  server->parts_ = std::make_unique<NodeParts>(
      options, std::move(loop),
      NodeParts::Network{*server->peers_, GlooTransportFactory(options.advertise),
                         GlooTransportFactory(options.advertise, Traffic::kBulk)});
  Node& node = server->parts_->node();
  if (options.gpus && !options.gpus->empty()) {
    FERRY_RETURN_IF_ERROR(Annotate(node.gpus.Served().status(), "--gpus"));
  }
  FERRY_RETURN_IF_ERROR(server->BindUnix(options));
  if (options.listen) FERRY_RETURN_IF_ERROR(server->BindTcp(options, tls));
  if (!options.state_dir.empty()) {
    FERRY_RETURN_IF_ERROR(
        Annotate(node.weights.shards().OpenStateDir(options.state_dir), "--state_dir"));
  }
  server->ReportGpuHealth();
  // The coordinator calls back before it admits a daemon, so TCP must be served. Local clients wait
  // until it has heard of what was on the disk.
  if (options.listen) server->endpoints_.back()->Serve(server->parts_->loop());
  FERRY_RETURN_IF_ERROR(Annotate(server->parts_->JoinCluster(), "--join"));
  server->endpoints_.front()->Serve(server->parts_->loop());
  return server;
}

Server::~Server() {
  parts_->node().gpus.Watch(nullptr);
  for (const auto& endpoint : endpoints_) endpoint->ReportStopping();
  parts_->Close();  // First, since the endpoints wait for every call to be answered.
  if (rings_ != nullptr) rings_->Stop();
  peers_->Stop();
  endpoints_.clear();
  parts_->StopThreads();
}

absl::Duration Server::RetireIfIdleFor(absl::Duration limit) {
  Node& node = parts_->node();
  return node.weights.Describe().shard_count() > 0 ? limit : node.clients.CloseIfUnusedFor(limit);
}

absl::Status Server::BindUnix(const ServerOptions& options) {
  Node& node = parts_->node();
  FERRY_ASSIGN_OR_RETURN(socket_lock_, SocketLock::Acquire(options.socket, options.socket_group));
  FERRY_ASSIGN_OR_RETURN(Listener packets, Listener::OnUnix(DescriptorSocketPath(options.socket),
                                                            SOCK_SEQPACKET, options.socket_group));
  FERRY_ASSIGN_OR_RETURN(rings_, RingServer::Start(node));
  descriptors_ =
      std::make_unique<DescriptorServer>(std::move(packets), parts_->loop(), node.clients, *rings_);
  FERRY_ASSIGN_OR_RETURN(Listener calls,
                         Listener::OnUnix(options.socket, SOCK_STREAM, options.socket_group));
  endpoints_.push_back(std::make_unique<Endpoint>(
      std::move(calls), EndpointOptions(), node.memory.overhead_budget(), [&](Router& router) {
        AddNodeServices(router, node);
        AddClientServices(router, node);
      }));
  return absl::OkStatus();
}

absl::Status Server::BindTcp(const ServerOptions& options, const std::optional<TlsKeys>& tls) {
  Node& node = parts_->node();
  absl::StatusOr<Listener> listener = Listener::OnTcp(*options.listen);
  FERRY_RETURN_IF_ERROR(Annotate(listener.status(), "--listen " + options.listen->ToString()));
  listen_address_ = {options.listen->host, listener->port()};
  node.cluster.SetAddress(HostPort{options.advertise, listener->port()}.ToString());
  endpoints_.push_back(std::make_unique<Endpoint>(
      *std::move(listener), EndpointOptions{options.token, tls, options.tls_anonymous_clients},
      node.memory.overhead_budget(), [&](Router& router) {
        AddNodeServices(router, node);
        AddClientServices(router, node);
        AddPeerService(router, node);
      }));
  return absl::OkStatus();
}

// The daemon as a whole stays healthy, since it still serves the host and its other GPUs.
void Server::ReportGpuHealth() {
  for (const auto& endpoint : endpoints_) endpoint->ReportHealth("gpus", true);
  parts_->node().gpus.Watch([this](DeviceId id, const absl::Status& health) {
    for (const auto& endpoint : endpoints_) {
      endpoint->ReportHealth(id.ToString(), health.ok());
      if (!health.ok()) endpoint->ReportHealth("gpus", false);
    }
  });
}

}  // namespace ferry::server
