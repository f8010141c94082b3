#pragma once

#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "core/mutex.h"
#include "server/comm/ccl/ccl_library.h"
#include "server/comm/ccl/ccl_plan.h"
#include "server/device/cuda/cuda_device.h"

namespace ferry::server {

// One rank's communicator in NCCL or FlagCX. Its calls are made on its GPU's issuing thread, and
// its owner must hold that GPU's turn. Start() and Issue() do not block, and end soon after a stop
// request. After that or an error, the GPU may still be at work, and only Release() ends that.
class CclRank : public std::enable_shared_from_this<CclRank> {
 public:
  CclRank(std::shared_ptr<const CclLibrary> library, CudaDevice& device)
      : library_(std::move(library)), device_(device), gpu_(device.gpu()) {}

  CudaDevice& device() const { return device_; }

  void Start(std::string id, int rank, int rank_count, std::stop_token stop, Done done);

  // `done` runs when the GPU has finished `calls`. Only the event in `buffers` is used.
  void Issue(std::vector<CclCall> calls, RankBuffers buffers, std::stop_token stop, Done done);

  // Blocks until the GPU has stopped, which with a faulty library may be never.
  void Release(bool in_good_order);

 private:
  void StartOnOwnThread(std::string id, int rank, int rank_count, std::stop_token stop, Done done);
  absl::StatusOr<bool> IsSettled(const std::stop_token& stop, absl::string_view what);
  absl::Status Enqueue(const std::vector<CclCall>& calls);
  CclLibrary::Result Make(const CclCall& call, CclLibrary::Comm comm);
  CclLibrary::Comm comm();

  const std::shared_ptr<const CclLibrary> library_;
  CudaDevice& device_;
  cuda::Gpu& gpu_;  // Outlives `device_`, so a thread stuck in the library may use it.
  std::unique_ptr<cuda::Stream> stream_;
  void* stream_handle_ = nullptr;

  Mutex mutex_;
  CclLibrary::Comm comm_ ABSL_GUARDED_BY(mutex_) = nullptr;
  bool released_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace ferry::server
