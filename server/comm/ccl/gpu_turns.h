#pragma once

#include <condition_variable>
#include <list>
#include <memory>
#include <set>
#include <stop_token>

#include "core/mutex.h"
#include "server/device/device_id.h"

namespace ferry::server {

// Lets one group at a time use NCCL or FlagCX on a GPU. Two groups' kernels can deadlock if two
// GPUs launch them in different orders, and the libraries allow no parallel calls for one GPU. Any
// thread may use it.
class GpuTurns {
 public:
  using Gpus = std::set<DeviceId>;

  // Exclusive use of a set of GPUs, until the last copy is destroyed.
  using Turn = std::shared_ptr<void>;

  // Null if any of `gpus` is held, or awaited by an earlier caller.
  Turn TryTake(const Gpus& gpus);

  // Blocks. Null after a stop request.
  Turn Take(const Gpus& gpus, const std::stop_token& stop);

 private:
  Mutex mutex_;
  std::condition_variable_any changed_;
  // The GPUs of each holder and waiter, in arrival order.
  std::list<Gpus> line_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ferry::server
