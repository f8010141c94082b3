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

  // Has all of its GPUs until it is dropped.
  using Turn = std::shared_ptr<void>;

  // Null if any is held, or wanted by an earlier caller.
  Turn TryTake(const Gpus& gpus);

  // Blocks. Null after a stop request.
  Turn Take(const Gpus& gpus, const std::stop_token& stop);

 private:
  Mutex mutex_;
  std::condition_variable_any changed_;
  // Those that hold and those that wait, in the order of their coming.
  std::list<Gpus> line_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ferry::server
