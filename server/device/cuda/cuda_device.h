#pragma once

#include <memory>

#include "server/device/cuda/cuda_engines.h"
#include "server/runtime/thread_pool.h"

namespace ferry::server {

// One GPU. Host memory that its moves touch is converted on `threads`.
class CudaDevice : public Device {
 public:
  // Makes the GPU's context, so it may take a second.
  static absl::StatusOr<std::unique_ptr<CudaDevice>> Open(cuda::Gpu& gpu, CudaArenas& arenas,
                                                          ThreadPool& threads);

  cuda::Gpu& gpu() const { return engines_.gpu; }
  Issuer& issuer() { return issuer_; }

  DeviceId id() const override { return {DeviceId::Kind::kCuda, gpu().info().ordinal}; }
  int64_t granularity() const override { return granularity_; }
  absl::StatusOr<std::unique_ptr<Arena>> Allocate(int64_t bytes, Protection protection) override;
  absl::StatusOr<std::unique_ptr<Queue>> NewQueue() override;
  absl::StatusOr<std::unique_ptr<Event>> NewEvent() override;

 private:
  CudaDevice(cuda::Gpu& gpu, CudaArenas& arenas, ThreadPool& threads, int64_t granularity,
             std::unique_ptr<Pipeline> pipeline);

  const int64_t granularity_;
  const std::unique_ptr<Pipeline> pipeline_;
  const std::unique_ptr<Queue> host_;
  Issuer issuer_;
  const CudaEngines engines_;
};

}  // namespace ferry::server
