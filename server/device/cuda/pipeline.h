#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <stop_token>
#include <vector>

#include "core/limits.h"
#include "core/mutex.h"
#include "kernels/cuda/gpu.h"

namespace ferry::server {

// The buffers through which bytes pass to and from one GPU, chunk by chunk. Several chunks are on
// their way at once, so that the host converts some while the copy engines move others. Ops take
// turns. Any thread may use it.
class Pipeline {
 public:
  static constexpr int64_t kChunkBytes = 4 * kMiB;

  // Room for a chunk on each side of the bus.
  struct Slot {
    std::byte* pinned;
    std::byte* on_gpu;
  };

  // Takes units [begin, end) through a slot.
  using Carry = std::function<void(int64_t begin, int64_t end, Slot slot, Done done)>;

  static absl::StatusOr<std::unique_ptr<Pipeline>> Create(cuda::Gpu& gpu);

  // Carries `count` units, `chunk` at a time. An error or a stop request ends it between chunks.
  void Run(int64_t count, int64_t chunk, Carry carry, std::stop_token stop, Done done);

 private:
  struct Flow;
  using FlowPtr = std::shared_ptr<Flow>;

  Pipeline() = default;

  void Dispatch();

  std::shared_ptr<std::byte> pinned_;
  std::unique_ptr<cuda::Memory> on_gpu_;

  Mutex mutex_;
  std::vector<Slot> free_ ABSL_GUARDED_BY(mutex_);
  std::deque<FlowPtr> waiting_ ABSL_GUARDED_BY(mutex_);  // With chunks left.
};

}  // namespace ferry::server
