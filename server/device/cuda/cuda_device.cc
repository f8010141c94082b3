#include "server/device/cuda/cuda_device.h"

#include "server/device/cpu/cpu_queue.h"
#include "server/device/cuda/cuda_event.h"
#include "server/device/cuda/cuda_queue.h"

namespace ferry::server {

absl::StatusOr<std::unique_ptr<CudaDevice>> CudaDevice::Open(cuda::Gpu& gpu, CudaArenas& arenas,
                                                             ThreadPool& threads) {
  FERRY_RETURN_IF_ERROR(cuda::CheckUsable(gpu.info()));
  FERRY_ASSIGN_OR_RETURN(const int64_t granularity, gpu.Granularity());
  FERRY_ASSIGN_OR_RETURN(std::unique_ptr<Pipeline> pipeline, Pipeline::Create(gpu));
  return std::unique_ptr<CudaDevice>(
      new CudaDevice(gpu, arenas, threads, granularity, std::move(pipeline)));
}

CudaDevice::CudaDevice(cuda::Gpu& gpu, CudaArenas& arenas, ThreadPool& threads, int64_t granularity,
                       std::unique_ptr<Pipeline> pipeline)
    : granularity_(granularity),
      pipeline_(std::move(pipeline)),
      host_(NewCpuQueue(threads)),
      issuer_(gpu, threads),
      engines_{gpu, arenas, issuer_, *pipeline_, *host_} {}

absl::StatusOr<std::unique_ptr<Arena>> CudaDevice::Allocate(int64_t bytes, Protection protection) {
  if (protection == Protection::kReadOnly) {
    return absl::InternalError("an importer can always write to a GPU's memory");
  }
  FERRY_ASSIGN_OR_RETURN(std::unique_ptr<cuda::Memory> memory, gpu().Allocate(bytes));
  // Zero the memory: it may hold another client's data, and a client can map the whole arena.
  FERRY_ASSIGN_OR_RETURN(const std::unique_ptr<cuda::Stream> stream, gpu().NewStream());
  FERRY_RETURN_IF_ERROR(stream->Zero(memory->data(), bytes));
  FERRY_RETURN_IF_ERROR(stream->Synchronize());
  return std::make_unique<CudaArena>(engines_.arenas, gpu(), std::move(memory), bytes);
}

absl::StatusOr<std::unique_ptr<Queue>> CudaDevice::NewQueue() { return NewCudaQueue(engines_); }

absl::StatusOr<std::unique_ptr<Event>> CudaDevice::NewEvent() {
  FERRY_ASSIGN_OR_RETURN(std::unique_ptr<cuda::Event> event, gpu().NewEvent(/*for_export=*/true));
  return std::make_unique<CudaEvent>(std::move(event));
}

}  // namespace ferry::server
