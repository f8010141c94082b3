#include "server/diagnostics/status.h"

#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <fstream>

#include <map>
#include "core/text.h"
#include "core/version.h"
#include "core/wire.h"
#include "server/runtime/waiting.h"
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

void AddCluster(Node& node, const absl::StatusOr<v1::PeerResponse>& listed,
                v1::NodeStatus& status) {
  if (!listed.ok()) return status.set_coordinator_error(ToProto(listed.status()).message());
  if (std::ranges::count(listed->members(), status.member_id(), &v1::Member::id) == 0) {
    const absl::Status outcome = node.cluster.join_outcome();
    return status.set_coordinator_error(
        "this daemon has not been admitted" +
        (outcome.ok() ? " again" : ": " + ToProto(outcome).message()));
  }
  *status.mutable_members() = listed->members();
  *status.mutable_lost_members() = listed->lost_members();
  *status.mutable_models() = listed->models();
  if (const auto catalog = node.weights.catalog(); catalog && status.models().empty())
    catalog->Describe(*status.mutable_models());
  MeasureLag(status.models(), *status.mutable_weights());
}

}  // namespace

v1::NodeStatus DescribeNode(Node& node) {
  v1::NodeStatus status;
  status.set_name(node.cluster.self().name());
  status.set_member_id(node.cluster.self().id());
  status.set_version(kVersion);
  status.set_thread_count(node.threads.thread_count());
  *status.mutable_weights() = node.weights.Describe();
  MeasureLag({}, *status.mutable_weights());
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
  node.groups.Describe(status);
  node.op_log.Describe(status);
  for (const CudaDevice* device : node.gpus.opened())
    DescribeGpu(device->gpu(), *status.add_gpus());
  node.cluster.Describe(status);
  if (const auto catalog = node.weights.catalog()) {
    status.set_directory_entry_count(status.directory_entry_count() + catalog->size());
  }
  DescribeProcess(status);
  status.set_is_draining(node.is_draining);
  status.set_metrics_address(node.setup.metrics_address);
  return status;
}

void GetStatus(Node& node, Reply<v1::NodeStatus> reply) {
  v1::PeerRequest request;
  request.mutable_list_members();
  node.cluster.AskCoordinator(std::move(request), kStatusPatience,
                              [&node, status = DescribeNode(node), reply = std::move(reply)](
                                  const absl::StatusOr<v1::PeerResponse>& response) mutable {
                                AddCluster(node, response, status);
                                reply(std::move(status));
                              });
}

v1::NodeStatus AwaitStatus(Node& node) {
  const Future<absl::StatusOr<v1::NodeStatus>> status;
  GetStatus(node, status.Setter());
  return *status.Await({});
}

void MeasureLag(const google::protobuf::RepeatedPtrField<v1::ModelStatus>& newest,
                v1::NodeStatus::Weights& weights) {
  std::map<ModelName, const v1::Reader*> last;
  for (v1::Reader& reader : *weights.mutable_readers()) {
    const auto model = std::ranges::find_if(newest, [&](const v1::ModelStatus& one) {
      return one.name() == reader.model() && one.namespace_() == reader.namespace_();
    });
    if (model != newest.end()) reader.set_lag(LagOf(reader, model->version(), model->serial()));
    const v1::Reader*& slowest = last[ModelName::Of(reader)];
    if (slowest == nullptr || reader.lag() > slowest->lag()) slowest = &reader;
  }
  weights.clear_fetched();
  for (const auto& [name, reader] : last) {
    v1::NodeStatus::Weights::Fetched& fetched = name.WriteTo(*weights.add_fetched());
    fetched.set_version(reader->version());
    fetched.set_serial(reader->serial());
    fetched.set_lag(reader->lag());
    fetched.set_has_reader(true);
  }
}

}  // namespace ferry::server
