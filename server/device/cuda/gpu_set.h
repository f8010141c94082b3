#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/mutex.h"
#include "server/device/cuda/cuda_device.h"

namespace ferry::server {

// The GPUs that the daemon may use. It opens the driver, and each GPU, only when first asked for
// it. Any thread may use it.
class GpuSet {
 public:
  // The GPUs to serve, each as "cuda:N" or a UUID. If absent, all.
  using Choice = std::optional<std::vector<std::string>>;

  // Told when a GPU is opened, and when it fails.
  using Watcher = std::function<void(DeviceId, const absl::Status& health)>;

  GpuSet(Choice choice, ThreadPool& threads) : choice_(std::move(choice)), threads_(threads) {}
  ~GpuSet();

  // Makes no context. NotFound if there is no driver, or none is chosen. InvalidArgument if a
  // chosen GPU does not exist.
  absl::StatusOr<std::vector<cuda::Gpu*>> Served() const;

  // By "cuda:N" or by UUID. Unavailable, with the devices that there are, if it is not served.
  absl::StatusOr<CudaDevice*> Open(const std::string& name);

  std::vector<CudaDevice*> opened();

  void Watch(Watcher watcher);

  // Finishes the GPUs' work. Call it while the threads still run.
  void Stop();

 private:
  CudaDevice* FindOpened(const std::string& name);
  void Report(DeviceId id, const absl::Status& health);

  const Choice choice_;
  ThreadPool& threads_;
  CudaArenas arenas_;

  Mutex opening_mutex_;
  Mutex mutex_;
  std::map<DeviceId, std::unique_ptr<CudaDevice>> opened_ ABSL_GUARDED_BY(mutex_);
  Watcher watcher_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ferry::server
