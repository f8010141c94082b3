// Internal: implements Gpu with the CUDA driver API.
#pragma once

#include <map>

#include "absl/functional/function_ref.h"
#include "core/mutex.h"
#include "kernels/cuda/api.h"
#include "kernels/cuda/gpu.h"

// Calls a function of the driver's in a GPU's context, and gives a Status.
#define FERRY_CUDA(gpu, function, ...) \
  (gpu).Call(#function, [&](const Api& api) { return api.function(__VA_ARGS__); })

namespace ferry::cuda {

inline CUdeviceptr AddressOf(const std::byte* data) { return reinterpret_cast<CUdeviceptr>(data); }

class DriverGpu : public Gpu {
 public:
  using Invocation = absl::FunctionRef<CUresult(const Api&)>;

  DriverGpu(const Api& api, CUdevice device, GpuInfo info)
      : api_(api), device_(device), info_(std::move(info)) {}

  CUdevice device() const { return device_; }
  absl::StatusOr<CUcontext> Context();
  absl::StatusOr<CUfunction> FindKernel(const KernelName& kernel);

  absl::Status Call(const char* function, Invocation invoke);

  // For a function that may answer CUDA_ERROR_NOT_READY, which gives false.
  absl::StatusOr<bool> Query(const char* function, Invocation invoke);

  // For destructors. It tries even after a failure, which may have left the context working.
  void Release(absl::FunctionRef<void(const Api&)> release);

  const GpuInfo& info() const override { return info_; }
  absl::Status MakeCurrent() override;
  absl::StatusOr<std::unique_ptr<Event>> NewEvent(bool for_export) override;
  absl::StatusOr<std::unique_ptr<Event>> ImportEvent(const std::string& handle) override;
  absl::StatusOr<std::unique_ptr<Stream>> NewStream() override;
  std::unique_ptr<Stream> BorrowStream(void* handle) override;
  absl::StatusOr<int64_t> Granularity() override;
  absl::StatusOr<std::unique_ptr<Memory>> Allocate(int64_t size) override;
  absl::StatusOr<std::unique_ptr<Memory>> Import(int fd, int64_t size) override;
  absl::StatusOr<std::shared_ptr<std::byte>> AllocatePinned(int64_t size) override;
  absl::StatusOr<std::shared_ptr<void>> Register(std::byte* data, int64_t size,
                                                 bool is_read_only) override;
  absl::Status Synchronize() override;
  absl::Status failure() const override;
  void Fail(absl::string_view cause) override;
  void OnFailure(std::function<void(const absl::Status&)> callback) override;

 private:
  absl::Status Check(const char* function, CUresult result);

  const Api api_;
  const CUdevice device_;
  const GpuInfo info_;

  Mutex context_mutex_;
  CUcontext context_ ABSL_GUARDED_BY(context_mutex_) = nullptr;

  Mutex modules_mutex_;
  std::map<const char*, CUmodule> modules_ ABSL_GUARDED_BY(modules_mutex_);  // By image.

  mutable Mutex failure_mutex_;
  absl::Status failure_ ABSL_GUARDED_BY(failure_mutex_);
  std::function<void(const absl::Status&)> on_failure_ ABSL_GUARDED_BY(failure_mutex_);
};

}  // namespace ferry::cuda
