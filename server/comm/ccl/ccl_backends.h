#pragma once

#include <map>
#include <memory>
#include <string>

#include "absl/time/time.h"
#include "core/collective.h"
#include "core/mutex.h"
#include "server/comm/ccl/ccl_library.h"
#include "server/comm/ccl/gpu_turns.h"
#include "server/device/cuda/gpu_set.h"
#include "server/runtime/blocking_pool.h"

namespace ferry::server {

// What all of a node's groups share in using NCCL and FlagCX. Any thread may use it.
class CclBackends {
 public:
  struct Options {
    std::string nccl_library;
    std::string flagcx_library;
    // If a library takes longer to stop a GPU's work, that GPU counts as failed.
    absl::Duration abort_limit;
  };

  CclBackends(Options options, GpuSet& gpus, BlockingPool& blocking)
      : options(std::move(options)), gpus(gpus), blocking(blocking) {}

  // Loads the backend's library on first use. Errors are as in ccl_library.h.
  absl::StatusOr<std::shared_ptr<const CclLibrary>> Library(Backend backend);

  // Unavailable unless the backend can be used.
  absl::Status Check(Backend backend);

  const Options options;
  GpuSet& gpus;
  BlockingPool& blocking;
  GpuTurns turns;

 private:
  Mutex mutex_;
  std::map<Backend, std::shared_ptr<const CclLibrary>> libraries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ferry::server
