#include "server/ops/node.h"

#include <unistd.h>

#include <ctime>
#include <fstream>

#include "core/text.h"
#include "core/version.h"
#include "core/wire.h"
#include "server/weights/weights.h"

namespace ferry::server {
namespace {

void DescribeProcess(v1::NodeStatus& status) {
  int64_t total_pages = 0;
  int64_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> total_pages >> resident_pages;
  status.set_resident_bytes(resident_pages * sysconf(_SC_PAGESIZE));

  timespec cpu_time = {};
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &cpu_time);
  *status.mutable_cpu_time() = ToProto(absl::DurationFromTimespec(cpu_time));
}

void DescribeGpu(const cuda::Gpu& gpu, v1::NodeStatus::Gpu& status) {
  status.set_device(gpu.info().device);
  status.set_uuid(gpu.info().uuid);
  status.set_model(Printable(gpu.info().model, 256));
  status.set_failure(ToProto(gpu.failure()).message());
}

void ServeWeights(Node& node, const v1::WeightsRequest& request, PeerReply reply) {
  node.weights.Serve(
      request, [reply = std::move(reply)](absl::StatusOr<v1::WeightsResponse> answer) mutable {
        if (!answer.ok()) return reply(answer.status());
        v1::PeerResponse response;
        *response.mutable_weights() = *std::move(answer);
        reply(std::move(response));
      });
}

void ServeOffer(Node& node, const v1::PeerRequest::Offer& offer, PeerReply reply) {
  const std::shared_ptr<Group> group = node.groups.FindEpoch(offer.epoch_id());
  if (group == nullptr) return reply(absl::AbortedError("it has closed the group"));
  group->mailroom().HearOffer(
      offer, [reply = std::move(reply)](const absl::StatusOr<uint64_t>& link_tag) mutable {
        if (!link_tag.ok()) return reply(link_tag.status());
        v1::PeerResponse response;
        response.set_link_tag(*link_tag);
        reply(std::move(response));
      });
}

}  // namespace

void DescribeNode(Node& node, Reply<v1::NodeStatus> reply) {
  v1::NodeStatus status;
  status.set_name(node.cluster.self().name());
  status.set_version(kVersion);
  status.set_thread_count(node.threads.thread_count());
  for (const std::shared_ptr<Client>& client : node.clients.All()) {
    status.set_client_count(status.client_count() + 1);
    status.set_tensor_count(status.tensor_count() + client->tensors().size());
    status.set_open_task_count(status.open_task_count() + client->tasks().open_task_count());
  }
  for (const MemoryManager::Usage& usage : node.memory.usage()) {
    v1::NodeStatus::Memory& memory = *status.add_memory();
    memory.set_device(usage.device.ToString());
    memory.set_limit_bytes(usage.limit_bytes);
    memory.set_used_bytes(usage.used_bytes);
    memory.set_reserved_bytes(usage.reserved_bytes);
  }
  for (const std::shared_ptr<Group>& group : node.groups.All()) {
    *status.add_groups() = group->Describe();
  }
  for (const CudaDevice* device : node.gpus.opened())
    DescribeGpu(device->gpu(), *status.add_gpus());
  *status.mutable_weights() = node.weights.Describe();
  status.set_directory_entry_count(node.cluster.directory_size() + node.weights.catalog_size());
  DescribeProcess(status);

  v1::PeerRequest request;
  request.mutable_list_members();
  node.cluster.AskCoordinator(
      std::move(request), absl::Seconds(2),
      [status, reply = std::move(reply)](const absl::StatusOr<v1::PeerResponse>& response) mutable {
        if (response.ok()) *status.mutable_members() = response->members();
        status.set_coordinator_error(ToProto(response.status()).message());
        reply(std::move(status));
      });
}

void ServePeer(Node& node, const v1::PeerRequest& request, PeerReply reply) {
  if (request.protocol_version() != kPeerProtocolVersion) {
    return reply(InvalidArgument(
        "node %s speaks protocol %d and not %d; run one release on all nodes",
        Quote(node.cluster.self().name()), kPeerProtocolVersion, request.protocol_version()));
  }
  const uint64_t first = request.first_coordinator_id();
  if (first != 0 && first != node.cluster.self().id()) node.cluster.NoteRestart();
  v1::PeerResponse response;
  if (request.has_end_epoch()) {
    if (const auto group = node.groups.FindEpoch(request.end_epoch().epoch_id())) {
      group->HearEnd(Ending::FromProto(request.end_epoch()));
    }
  } else if (request.has_find_late_ranks()) {
    if (const auto group = node.groups.FindEpoch(request.find_late_ranks().epoch_id())) {
      for (const int rank : group->LateRanks(request.find_late_ranks().sequence())) {
        response.add_late_ranks(rank);
      }
    }
  } else if (request.has_offer()) {
    return ServeOffer(node, request.offer(), std::move(reply));
  } else if (request.has_weights()) {
    return ServeWeights(node, request.weights(), std::move(reply));
  } else {
    return node.cluster.Serve(request, std::move(reply));
  }
  reply(std::move(response));
}

}  // namespace ferry::server
