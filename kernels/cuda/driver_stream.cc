// A GPU's streams and events.
#include <cstring>

#include "kernels/cuda/driver_gpu.h"
#include "kernels/cuda/grid.h"

namespace ferry::cuda {
namespace {

class DriverEvent : public Event {
 public:
  DriverEvent(DriverGpu& gpu, CUevent handle) : gpu_(gpu), handle_(handle) {}
  ~DriverEvent() override {
    gpu_.Release([this](const Api& api) { api.cuEventDestroy(handle_); });
  }

  static CUevent HandleOf(const Event& event) {
    return static_cast<const DriverEvent&>(event).handle_;
  }

  absl::StatusOr<bool> IsComplete() const override {
    return gpu_.Query("cuEventQuery", [this](const Api& api) { return api.cuEventQuery(handle_); });
  }

  absl::StatusOr<std::string> Export() const override {
    CUipcEventHandle exported = {};
    FERRY_RETURN_IF_ERROR(FERRY_CUDA(gpu_, cuIpcGetEventHandle, &exported, handle_));
    return std::string(exported.reserved, sizeof(exported.reserved));
  }

 private:
  DriverGpu& gpu_;
  const CUevent handle_;
};

class DriverStream : public Stream {
 public:
  DriverStream(DriverGpu& gpu, CUstream handle, bool owned)
      : gpu_(gpu), handle_(handle), owned_(owned) {}
  ~DriverStream() override {
    if (owned_) gpu_.Release([this](const Api& api) { api.cuStreamDestroy(handle_); });
  }

  Gpu& gpu() const override { return gpu_; }
  void* handle() const override { return handle_; }

  absl::Status Copy(std::byte* to, const std::byte* from, int64_t size) override {
    if (size == 0) return absl::OkStatus();
    return FERRY_CUDA(gpu_, cuMemcpyAsync, AddressOf(to), AddressOf(from), size, handle_);
  }

  absl::Status UploadRows(std::byte* to, int64_t to_stride, const std::byte* from,
                          int64_t from_stride, int64_t row_bytes, int64_t rows) override {
    CUDA_MEMCPY2D copy = {};
    copy.srcMemoryType = CU_MEMORYTYPE_HOST;
    copy.srcHost = from;
    copy.srcPitch = from_stride;
    copy.dstMemoryType = CU_MEMORYTYPE_DEVICE;
    copy.dstDevice = AddressOf(to);
    copy.dstPitch = to_stride;
    copy.WidthInBytes = row_bytes;
    copy.Height = rows;
    return FERRY_CUDA(gpu_, cuMemcpy2DAsync, &copy, handle_);
  }

  absl::Status CopyFromPeer(std::byte* to, Gpu& peer, const std::byte* from,
                            int64_t size) override {
    FERRY_RETURN_IF_ERROR(peer.failure());
    FERRY_ASSIGN_OR_RETURN(const CUcontext here, gpu_.Context());
    FERRY_ASSIGN_OR_RETURN(const CUcontext there, static_cast<DriverGpu&>(peer).Context());
    return FERRY_CUDA(gpu_, cuMemcpyPeerAsync, AddressOf(to), here, AddressOf(from), there, size,
                      handle_);
  }

  absl::Status Zero(std::byte* data, int64_t size) override {
    if (size == 0) return absl::OkStatus();
    return FERRY_CUDA(gpu_, cuMemsetD8Async, AddressOf(data), 0, size, handle_);
  }

  absl::Status Launch(const KernelName& kernel, int64_t block_count,
                      const void* arguments) override {
    if (block_count == 0) return absl::OkStatus();
    if (block_count > INT32_MAX) {
      return InvalidArgument("%d blocks are more than a GPU runs; split the tensor", block_count);
    }
    FERRY_ASSIGN_OR_RETURN(const CUfunction function, gpu_.FindKernel(kernel));
    void* parameter = const_cast<void*>(arguments);
    return FERRY_CUDA(gpu_, cuLaunchKernel, function, block_count, 1, 1, kBlockThreads, 1, 1, 0,
                      handle_, &parameter, nullptr);
  }

  absl::Status Record(Event& event) override {
    return FERRY_CUDA(gpu_, cuEventRecord, DriverEvent::HandleOf(event), handle_);
  }

  absl::Status Wait(const Event& event) override {
    return FERRY_CUDA(gpu_, cuStreamWaitEvent, handle_, DriverEvent::HandleOf(event), 0);
  }

  absl::StatusOr<bool> IsIdle() const override {
    return gpu_.Query("cuStreamQuery",
                      [this](const Api& api) { return api.cuStreamQuery(handle_); });
  }

  absl::StatusOr<bool> IsCapturing() const override {
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    FERRY_RETURN_IF_ERROR(FERRY_CUDA(gpu_, cuStreamIsCapturing, handle_, &capture));
    return capture != CU_STREAM_CAPTURE_STATUS_NONE;
  }

  absl::Status Synchronize() const override {
    return FERRY_CUDA(gpu_, cuStreamSynchronize, handle_);
  }

 private:
  DriverGpu& gpu_;
  const CUstream handle_;
  const bool owned_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Event>> DriverGpu::NewEvent(bool for_export) {
  const unsigned flags = CU_EVENT_DISABLE_TIMING | (for_export ? CU_EVENT_INTERPROCESS : 0);
  CUevent event = nullptr;
  FERRY_RETURN_IF_ERROR(FERRY_CUDA(*this, cuEventCreate, &event, flags));
  return std::make_unique<DriverEvent>(*this, event);
}

absl::StatusOr<std::unique_ptr<Event>> DriverGpu::ImportEvent(const std::string& handle) {
  CUipcEventHandle imported = {};
  if (handle.size() != sizeof(imported))
    return absl::DataLossError("an event's handle is truncated");
  std::memcpy(&imported, handle.data(), handle.size());
  CUevent event = nullptr;
  FERRY_RETURN_IF_ERROR(FERRY_CUDA(*this, cuIpcOpenEventHandle, &event, imported));
  return std::make_unique<DriverEvent>(*this, event);
}

absl::StatusOr<std::unique_ptr<Stream>> DriverGpu::NewStream() {
  CUstream stream = nullptr;
  FERRY_RETURN_IF_ERROR(FERRY_CUDA(*this, cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING));
  return std::make_unique<DriverStream>(*this, stream, /*owned=*/true);
}

std::unique_ptr<Stream> DriverGpu::BorrowStream(void* handle) {
  return std::make_unique<DriverStream>(*this, static_cast<CUstream>(handle), /*owned=*/false);
}

}  // namespace ferry::cuda
