#include "server/ops/node.h"

#include <unistd.h>

#include <ctime>
#include <fstream>

#include "core/version.h"
#include "core/wire.h"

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

}  // namespace

void DescribeNode(Node& node, Reply<v1::NodeStatus> reply) {
  v1::NodeStatus status;
  status.set_name(node.name);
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
  DescribeProcess(status);
  reply(std::move(status));
}

}  // namespace ferry::server
