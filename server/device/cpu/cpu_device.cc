#include "server/device/cpu/cpu_device.h"

#include <unistd.h>

#include "server/device/cpu/cpu_queue.h"
#include "server/device/cpu/memfd_arena.h"

namespace ferry::server {
namespace {

class CpuDevice : public Device {
 public:
  CpuDevice(ThreadPool& threads, DeviceId id) : threads_(threads), id_(id) {}

  DeviceId id() const override { return id_; }
  int64_t granularity() const override { return sysconf(_SC_PAGESIZE); }

  absl::StatusOr<std::unique_ptr<Arena>> Allocate(int64_t bytes, Protection protection) override {
    return NewMemfdArena(bytes, protection);
  }

  absl::StatusOr<std::unique_ptr<Queue>> NewQueue() override { return NewCpuQueue(threads_); }

  absl::StatusOr<std::unique_ptr<Event>> NewEvent() override {
    return InvalidArgument("%s has no events; give a GPU", id_.ToString());
  }

 private:
  ThreadPool& threads_;
  const DeviceId id_;
};

}  // namespace

std::unique_ptr<Device> NewCpuDevice(ThreadPool& threads, DeviceId id) {
  return std::make_unique<CpuDevice>(threads, id);
}

}  // namespace ferry::server
