#include "server/server.h"

#include <unistd.h>

#include <array>
#include <climits>
#include <future>

#include "absl/strings/str_cat.h"
#include "core/text.h"
#include "server/device/cpu/cpu_device.h"
#include "server/rpc/services.h"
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

std::string AdvertisedHost(const ServerOptions& options) {
  if (!options.advertise.empty()) return options.advertise;
  return options.listen && !options.listen->IsWildcard() ? options.listen->host : HostName();
}

int64_t HostMemory() { return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE); }

MemoryManager::Opener GpuOpener(GpuSet& gpus, std::optional<int64_t> limit) {
  return [&gpus, limit](DeviceId id) -> absl::StatusOr<MemoryManager::Opened> {
    FERRY_ASSIGN_OR_RETURN(CudaDevice* const device, gpus.Open(id.ToString()));
    return MemoryManager::Opened{device, limit.value_or(device->gpu().info().memory_bytes / 2)};
  };
}

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const ServerOptions& options) {
  FERRY_RETURN_IF_ERROR(CheckOptions(options));
  FERRY_ASSIGN_OR_RETURN(std::unique_ptr<EventLoop> loop, EventLoop::Start());
  std::unique_ptr<Server> server(new Server(options, std::move(loop)));
  if (options.gpus && !options.gpus->empty()) {
    FERRY_RETURN_IF_ERROR(Annotate(server->gpus_.Served().status(), "--gpus"));
  }
  FERRY_RETURN_IF_ERROR(server->Bind(options));
  server->ReportGpuHealth();
  for (const auto& endpoint : server->endpoints_) endpoint->Serve();
  FERRY_RETURN_IF_ERROR(Annotate(server->JoinCluster(), "--join"));
  return server;
}

Server::Server(const ServerOptions& options, std::unique_ptr<EventLoop> loop)
    : loop_(std::move(loop)),
      threads_(options.threads),
      gpus_(options.gpus, threads_),
      memory_(*loop_, threads_, NewCpuDevice(threads_),
              options.memory_limit.value_or(HostMemory() / 2),
              GpuOpener(gpus_, options.gpu_memory_limit)),
      clients_(memory_, *loop_, threads_),
      peers_(options.token),
      cluster_({.node_name = options.node_name.empty() ? HostName() : options.node_name,
                .join = options.join ? options.join->ToString() : "",
                .peer_timeout = options.peer_timeout},
               peers_, *loop_),
      ccl_({options.nccl_library, options.flagcx_library, 3 * options.peer_timeout}, gpus_,
           blocking_),
      groups_({cluster_, *loop_, blocking_, memory_, GlooTransportFactory(AdvertisedHost(options)),
               &ccl_}),
      // With a Gloo thread of its own, so that no collective waits behind a model.
      weights_({cluster_, *loop_, threads_, blocking_, memory_,
                GlooTransportFactory(AdvertisedHost(options), Traffic::kBulk)},
               options.parcel_size),
      node_{threads_, memory_, clients_, cluster_, groups_, blocking_, gpus_, ccl_, weights_} {}

Server::~Server() {
  gpus_.Watch(nullptr);
  for (const auto& endpoint : endpoints_) endpoint->ReportStopping();
  // First answer every call, since the endpoints wait for that. Then stop the threads, so that
  // nothing runs while the parts are destroyed.
  clients_.Close();
  groups_.Close();
  weights_.Stop();
  cluster_.Stop();
  peers_.Stop();
  endpoints_.clear();
  loop_->Stop();
  blocking_.Stop();
  gpus_.Stop();
  threads_.Stop();
}

absl::Duration Server::RetireIfIdleFor(absl::Duration limit) {
  return weights_.Describe().shard_count() > 0 ? limit : clients_.CloseIfUnusedFor(limit);
}

absl::Status Server::Bind(const ServerOptions& options) {
  FERRY_ASSIGN_OR_RETURN(socket_lock_, SocketLock::Acquire(options.socket));
  FERRY_ASSIGN_OR_RETURN(descriptors_, DescriptorServer::Start(DescriptorSocketPath(options.socket),
                                                               *loop_, clients_));
  const auto add_services = [this](Router& router) {
    AddPlannerService(router, node_);
    AddNodeService(router, node_);
    AddClientServices(router, node_);
  };

  auto local = Endpoint::Bind({.target = GrpcTargetOfSocket(options.socket)}, add_services);
  FERRY_RETURN_IF_ERROR(Annotate(local.status(), absl::StrCat("--socket ", Quote(options.socket))));
  endpoints_.push_back(*std::move(local));
  if (!options.listen) return absl::OkStatus();

  auto tcp = Endpoint::Bind({.target = options.listen->ToString(), .token = options.token},
                            [&](Router& router) {
                              add_services(router);
                              AddPeerService(router, node_);
                            });
  FERRY_RETURN_IF_ERROR(Annotate(tcp.status(), "--listen " + options.listen->ToString()));
  listen_address_ = {options.listen->host, (*tcp)->port()};
  cluster_.SetAddress(HostPort{AdvertisedHost(options), (*tcp)->port()}.ToString());
  endpoints_.push_back(*std::move(tcp));
  return absl::OkStatus();
}

// The daemon as a whole stays healthy, since it still serves the host and its other GPUs.
void Server::ReportGpuHealth() {
  for (const auto& endpoint : endpoints_) endpoint->ReportHealth("gpus", true);
  gpus_.Watch([this](DeviceId id, const absl::Status& health) {
    for (const auto& endpoint : endpoints_) {
      endpoint->ReportHealth(id.ToString(), health.ok());
      if (!health.ok()) endpoint->ReportHealth("gpus", false);
    }
  });
}

// A coordinator that refuses us is a mistake to stop for. One that is absent may yet start.
absl::Status Server::JoinCluster() {
  std::promise<absl::Status> promise;
  std::future<absl::Status> first_try = promise.get_future();
  cluster_.Join([promise = std::move(promise)](absl::Status status) mutable {
    promise.set_value(std::move(status));
  });
  if (first_try.wait_for(std::chrono::seconds(5)) != std::future_status::ready) {
    return absl::OkStatus();
  }
  const absl::Status status = first_try.get();
  return absl::IsUnavailable(status) ? absl::OkStatus() : status;
}

}  // namespace ferry::server
