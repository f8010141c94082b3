#pragma once

#include <map>
#include <memory>
#include <set>

#include "core/mutex.h"
#include "kernels/cuda/gpu.h"
#include "server/device/device.h"

namespace ferry::server {

class CudaArena;

// The arenas of all GPUs, by address. Any thread may use it.
class CudaArenas {
 public:
  // Null if the address is on the host. The caller must be keeping that memory alive.
  CudaArena* Find(const std::byte* address);

 private:
  friend class CudaArena;

  Mutex mutex_;
  std::map<const std::byte*, CudaArena*> by_end_ ABSL_GUARDED_BY(mutex_);
};

// The driver counts references across processes. So the memory goes back to the GPU when the daemon
// and the client have both let go, however they end, and the daemon never hands it out again.
class CudaArena : public Arena {
 public:
  CudaArena(CudaArenas& all, cuda::Gpu& gpu, std::unique_ptr<cuda::Memory> memory, int64_t size);
  ~CudaArena() override;

  cuda::Gpu& gpu() const { return gpu_; }

  // Before a copy to another GPU.
  absl::Status ShareWith(cuda::Gpu& peer);

  std::byte* base() const override { return memory_->data(); }
  absl::StatusOr<UniqueFd> Export(HolderId) override { return memory_->Export(); }
  bool IsHeldBy(HolderId) const override { return false; }
  void LeaveToHolders() override {}

 private:
  CudaArenas& all_;
  cuda::Gpu& gpu_;
  const std::unique_ptr<cuda::Memory> memory_;
  const int64_t size_;

  Mutex mutex_;
  std::set<const cuda::Gpu*> peers_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ferry::server
