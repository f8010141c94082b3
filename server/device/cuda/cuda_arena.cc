#include "server/device/cuda/cuda_arena.h"

namespace ferry::server {

CudaArena* CudaArenas::Find(const std::byte* address) {
  const MutexLock lock(mutex_);
  const auto next = by_end_.upper_bound(address);
  if (next == by_end_.end() || std::less()(address, next->second->base())) return nullptr;
  return next->second;
}

CudaArena::CudaArena(CudaArenas& all, cuda::Gpu& gpu, std::unique_ptr<cuda::Memory> memory,
                     int64_t size)
    : all_(all), gpu_(gpu), memory_(std::move(memory)), size_(size) {
  const MutexLock lock(all_.mutex_);
  all_.by_end_[memory_->data() + size_] = this;
}

CudaArena::~CudaArena() {
  const MutexLock lock(all_.mutex_);
  all_.by_end_.erase(memory_->data() + size_);
}

absl::Status CudaArena::ShareWith(cuda::Gpu& peer) {
  const MutexLock lock(mutex_);
  if (peers_.contains(&peer)) return absl::OkStatus();
  FERRY_RETURN_IF_ERROR(memory_->ShareWith(peer));
  peers_.insert(&peer);
  return absl::OkStatus();
}

}  // namespace ferry::server
