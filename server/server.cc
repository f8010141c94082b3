#include "server/server.h"

#include <sys/socket.h>

#include <algorithm>

#include "core/os/token_keys.h"
#include "core/status.h"
#include "core/text.h"
#include "server/diagnostics/metrics.h"
#include "server/memory/host_memory.h"
#include "server/node_parts.h"
#include "server/process/advertised.h"
#include "server/process/socket_lock.h"
#include "server/rpc/daemon_keys.h"
#include "server/rpc/descriptor_server.h"
#include "server/rpc/endpoint.h"
#include "server/rpc/grpc_etcd.h"
#include "server/rpc/grpc_peer_control.h"
#include "server/rpc/listener.h"
#include "server/rpc/page_server.h"
#include "server/rpc/ring_server.h"
#include "server/rpc/services.h"
#include "server/runtime/log.h"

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
  if (!options.listen &&
      (!std::holds_alternative<std::monostate>(options.join) || !options.advertise.empty())) {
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

// A daemon that only serves remote clients needs no address to advertise, so a default may fail.
absl::StatusOr<Advertised> ChooseAdvertised(const ServerOptions& options) {
  if (!options.listen) return Advertised();
  const bool is_guessed = options.advertise.empty() && options.listen->IsWildcard();
  const std::string host = !options.advertise.empty() ? options.advertise
                           : is_guessed               ? HostName()
                                                      : options.listen->host;
  absl::StatusOr<Advertised> advertised = Advertised::Resolve(host, *options.listen);
  if (!advertised.ok()) {
    if (!options.advertise.empty()) return advertised;
    if (is_guessed) LogWarning("this host's name %s", advertised.status().message());
    return Advertised{host};
  }
  if (is_guessed && advertised->is_loopback) {
    LogWarning("this host's name %s is %s here, so no other host can join; set --advertise",
               Quote(host), advertised->ip);
  }
  if (!is_guessed) advertised->TellGpuLibraries();
  return advertised;
}

// With no --tls_cert, keys come from the token. A daemon on loopback needs none, and starts sooner.
absl::StatusOr<EndpointOptions> SecureTcp(const ServerOptions& options,
                                          const Advertised& advertised) {
  using enum EndpointOptions::Callers;
  EndpointOptions endpoint = {options.token, std::nullopt, options.tls_anonymous_clients};
  if (!options.listen) return endpoint;
  if (!options.tls.empty()) {
    FERRY_ASSIGN_OR_RETURN(endpoint.tls, LoadKeys(options.tls, "tls_"));
    if (options.tls.cert.empty()) return InvalidArgument("--tls_ca needs --tls_cert and --tls_key");
    endpoint.without_tls = kNone;
  } else if (options.token &&
             !(options.listen->IsLoopback() && HostPort{advertised.host}.IsLoopback())) {
    std::vector<std::string> hosts = {advertised.host, advertised.ip, HostName(), "localhost"};
    std::erase_if(hosts, [](const std::string& host) {
      return !HostPort::Parse(HostPort{host}.ToString()).ok();
    });
    FERRY_ASSIGN_OR_RETURN(endpoint.tls, DaemonKeysOfToken(*options.token, hosts));
    endpoint.without_tls = options.trusted_network ? kAll : kOfThisHost;
  }
  return endpoint;
}

absl::StatusOr<TransportChoice> ChooseTransport(const ServerOptions& options,
                                                const Advertised& advertised) {
  const bool wants_secrecy = !options.tls.empty() || (options.token && !advertised.is_loopback);
  return TransportChoice::Make(
      {.flag = options.listen ? options.transport : TransportFlag::kGloo,
       .ucx_library = options.ucx_library,
       .host = advertised.ip.empty() ? advertised.host : advertised.ip,
       .interface = advertised.interface.empty() ? "all" : advertised.interface,
       .encrypts = wants_secrecy && !options.trusted_network,
       .trusts_network = options.trusted_network});
}

// Null unless --join names etcd.
absl::StatusOr<std::unique_ptr<Etcd>> ConnectToEtcd(const ServerOptions& options) {
  const EtcdAccess& access = options.etcd;
  const EtcdAddress* const address = std::get_if<EtcdAddress>(&options.join);
  if (address == nullptr) {
    if (access.tls.empty() && !access.plaintext && access.user.empty() && !access.password)
      return nullptr;
    return InvalidArgument("the --etcd_ flags need --join etcd://HOST:PORT/CLUSTER");
  }
  if (access.user.empty() == access.password.has_value()) {
    return InvalidArgument(
        "--etcd_user and --etcd_password_file go together; give both, or neither");
  }
  EtcdCredentials credentials = {.user = access.user, .password = access.password.value_or("")};
  if (!access.tls.empty()) {
    if (access.plaintext)
      return InvalidArgument(
          "--etcd_plaintext and etcd's certificates contradict each other; give one");
    if (access.tls.ca.empty()) return InvalidArgument("--etcd_cert and --etcd_key need --etcd_ca");
    FERRY_ASSIGN_OR_RETURN(credentials.tls, LoadKeys(access.tls, "etcd_"));
  }
  // Whoever can write to the cluster's keys can drop its versions.
  const auto remote = std::ranges::find_if_not(address->endpoints, &HostPort::IsLoopback);
  if (!credentials.tls && remote != address->endpoints.end() && !access.plaintext &&
      !options.insecure && !options.trusted_network) {
    return InvalidArgument(
        "etcd at %s is on another host; give --etcd_ca for TLS, or --etcd_plaintext if no one else "
        "can reach it",
        remote->ToString());
  }
  return NewGrpcEtcd(*address, std::move(credentials));
}

void FillInDefaults(ServerOptions& options) {
  if (options.node_name.empty()) options.node_name = HostName();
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
  FERRY_ASSIGN_OR_RETURN(const Advertised advertised, ChooseAdvertised(options));
  FERRY_ASSIGN_OR_RETURN(const EndpointOptions tcp, SecureTcp(options, advertised));
  FERRY_ASSIGN_OR_RETURN(const TransportChoice transport, ChooseTransport(options, advertised));
  FERRY_ASSIGN_OR_RETURN(std::unique_ptr<EventLoop> loop, EventLoop::Start());
  FERRY_ASSIGN_OR_RETURN(std::unique_ptr<Etcd> etcd, ConnectToEtcd(options));
  std::unique_ptr<Server> server(new Server());
  server->etcd_ = std::move(etcd);
  server->peers_ = std::make_unique<GrpcPeerControl>(
      options.token, options.tls.empty() ? std::nullopt : tcp.tls, options.trusted_network);
  server->parts_ =
      std::make_unique<NodeParts>(options, std::move(loop),
                                  NodeParts::Network{*server->peers_, transport.for_groups,
                                                     transport.for_weights, server->etcd_.get()});
  Node& node = server->parts_->node();
  node.setup = {.socket = options.socket,
                .socket_group = options.socket_group,
                .state_dir = options.state_dir,
                .advertised_ip = advertised.ip,
                .only_this_host = advertised.is_loopback,
                .has_token = options.token.has_value(),
                .has_tls = tcp.tls.has_value(),
                .trusts_network = options.trusted_network,
                .transport = transport.report};
  if (options.gpus && !options.gpus->empty()) {
    FERRY_RETURN_IF_ERROR(Annotate(node.gpus.Served().status(), "--gpus"));
  }
  FERRY_RETURN_IF_ERROR(server->BindUnix(options));
  if (options.listen) FERRY_RETURN_IF_ERROR(server->BindTcp(options, advertised, tcp));
  if (!options.state_dir.empty()) {
    FERRY_RETURN_IF_ERROR(
        Annotate(node.weights.shards().OpenStateDir(options.state_dir), "--state_dir"));
  }
  if (options.metrics) FERRY_RETURN_IF_ERROR(server->BindMetrics(*options.metrics));
  server->ReportGpuHealth();
  // Serve TCP before joining, since the coordinator probes a daemon before admitting it. Serve
  // local clients last, once the coordinator knows of the versions on this node's disk.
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
  metrics_.reset();
  endpoints_.clear();
  parts_->StopThreads();
}

absl::Duration Server::RetireIfIdleFor(absl::Duration limit) {
  Node& node = parts_->node();
  return node.weights.Describe().shard_count() > 0 ? limit : node.clients.CloseIfUnusedFor(limit);
}

void Server::StartDraining() {
  for (const auto& endpoint : endpoints_) endpoint->ReportStopping();
  parts_->node().is_draining = true;
  parts_->node().weights.shards().Drain();
}

bool Server::HasDrained() {
  constexpr std::chrono::milliseconds kQuiet(250);
  Node& node = parts_->node();
  const auto now = OpLog::Clock::now();
  if (node.weights.IsBusy()) weights_last_busy_ = now;
  // Ignore ops that may wait for a version for ever. IsBusy() covers a fetch that has found one.
  const auto ops_last_busy = node.op_log.LastBusy({"find_version", "fetch"});
  const std::shared_ptr<CatalogService> catalog = node.weights.catalog();
  return std::max(weights_last_busy_, ops_last_busy) + kQuiet < now &&
         !(catalog && catalog->IsBusy());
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

absl::Status Server::BindTcp(const ServerOptions& options, const Advertised& advertised,
                             const EndpointOptions& endpoint) {
  Node& node = parts_->node();
  absl::StatusOr<Listener> listener = Listener::OnTcp(*options.listen);
  FERRY_RETURN_IF_ERROR(Annotate(listener.status(), "--listen " + options.listen->ToString()));
  listen_address_ = {options.listen->host, listener->port()};
  node.setup.listen = listen_address_->ToString();
  v1::PeerRequest::Origin origin;
  origin.set_network_id(NetworkId());
  origin.set_advertises_loopback(advertised.is_loopback);
  node.cluster.SetAddress(HostPort{advertised.host, listener->port()}.ToString(), origin);
  endpoints_.push_back(std::make_unique<Endpoint>(
      *std::move(listener), endpoint, node.memory.overhead_budget(), [&](Router& router) {
        AddNodeServices(router, node);
        AddClientServices(router, node);
        AddPeerService(router, node);
      }));
  return absl::OkStatus();
}

absl::Status Server::BindMetrics(const HostPort& address) {
  Node& node = parts_->node();
  absl::StatusOr<Listener> listener = Listener::OnTcp(address);
  FERRY_RETURN_IF_ERROR(Annotate(listener.status(), "--metrics " + address.ToString()));
  metrics_ = std::make_unique<Listener>(*std::move(listener));
  const std::string bound = HostPort{address.host, metrics_->port()}.ToString();
  node.setup.metrics_address = bound;
  metrics_->Start(node.loop, ServePage(MetricsPage(node), node.blocking));
  LogInfo("serving metrics at %s", bound);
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
