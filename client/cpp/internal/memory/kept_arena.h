// Internal: a sealed arena that stays mapped from one version of a model to the next.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>

#include "core/mutex.h"
#include "core/os/unique_fd.h"
#include "core/status.h"
#include "kernels/cuda/gpu.h"

namespace ferry::internal {

// Mapping a shard's pages, and still more registering them with CUDA, takes longer than copying
// them. A publisher could not even map its shard for writing again, once that has been sealed. Safe
// to use from several threads.
class KeptArena {
 public:
  static absl::StatusOr<std::shared_ptr<KeptArena>> Map(const UniqueFd& fd, int64_t size,
                                                        bool for_writing);
  KeptArena(const KeptArena&) = delete;
  ~KeptArena();

  std::byte* data() const { return data_; }
  int64_t size() const { return size_; }

  // A publisher's mapping is read-only except while the result lives, so that a stray write
  // faults, and does not change a shard that readers trust.
  absl::StatusOr<std::shared_ptr<void>> OpenForWriting();

  // Lets GPUs copy by DMA. If the driver refuses, copies go through its own buffers.
  void Register(cuda::Gpu& gpu);

 private:
  KeptArena(std::byte* data, int64_t size) : data_(data), size_(size) {}

  std::byte* const data_;
  const int64_t size_;
  std::atomic<bool> is_open_ = false;

  Mutex mutex_;
  int registered_for_ ABSL_GUARDED_BY(mutex_) = 0;  // PROT_READ, or PROT_WRITE for both.
  std::shared_ptr<void> registration_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ferry::internal
