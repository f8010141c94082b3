#include "server/node_parts.h"

#include "server/device/cpu/cpu_device.h"
#include "server/runtime/waiting.h"

namespace ferry::server {
namespace {

constexpr absl::Duration kPatienceForCoordinator = absl::Seconds(5);

MemoryManager::Opener GpuOpener(GpuSet& gpus, std::optional<int64_t> limit) {
  return [&gpus, limit](DeviceId id) -> absl::StatusOr<MemoryManager::Opened> {
    FERRY_ASSIGN_OR_RETURN(CudaDevice* const device, gpus.Open(id.ToString()));
    return MemoryManager::Opened{device, limit.value_or(device->gpu().info().memory_bytes / 2)};
  };
}

std::string CoordinatorAddress(const ServerOptions& options) {
  const HostPort* const address = std::get_if<HostPort>(&options.join);
  return address != nullptr ? address->ToString() : "";
}

}  // namespace

NodeParts::NodeParts(const ServerOptions& options, std::unique_ptr<EventLoop> loop, Network network)
    : loop_(std::move(loop)),
      threads_(options.threads),
      gpus_(options.gpus, threads_),
      memory_(*loop_, threads_, NewCpuDevice(threads_), *options.memory_limit,
              GpuOpener(gpus_, options.gpu_memory_limit)),
      clients_(memory_, *loop_, threads_),
      cluster_({.node_name = options.node_name,
                .join = CoordinatorAddress(options),
                .etcd = network.etcd,
                .peer_timeout = options.peer_timeout},
               network.peers, *loop_),
      ccl_({options.nccl_library, options.flagcx_library, 3 * options.peer_timeout}, gpus_,
           blocking_),
      groups_({cluster_, *loop_, blocking_, memory_, std::move(network.for_groups), &ccl_}),
      weights_({cluster_, *loop_, threads_, blocking_, memory_, std::move(network.for_weights)},
               options.parcel_size),
      node_{threads_,  memory_, clients_, cluster_, groups_,
            blocking_, gpus_,   ccl_,     weights_, *loop_} {}

absl::Status NodeParts::JoinCluster() {
  const Future<absl::Status> joined;
  cluster_.Join(joined.Setter());
  const absl::Status status = joined.AwaitFor(kPatienceForCoordinator);
  // So that a reader who comes next finds the versions that were on the disk.
  if (status.ok()) weights_.shards().AwaitSent(kPatienceForCoordinator);
  return absl::IsUnavailable(status) || absl::IsCancelled(status) ? absl::OkStatus() : status;
}

void NodeParts::Close() {
  clients_.Close();
  groups_.Close();
  weights_.Stop();
  cluster_.Stop();
}

// So that nothing runs while the parts are destroyed.
void NodeParts::StopThreads() {
  loop_->Stop();
  blocking_.Stop();
  gpus_.Stop();
  threads_.Stop();
}

}  // namespace ferry::server
