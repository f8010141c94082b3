#include "server/device/cuda/pipeline.h"

#include <algorithm>

#include "server/runtime/wait_group.h"

namespace ferry::server {
namespace {

constexpr int kSlotCount = 8;

}  // namespace

// One call of Run(), which ends when its last reference has gone.
struct Pipeline::Flow {
  bool IsOver() const {
    if (stop.stop_requested()) parts.Add(absl::CancelledError("stopped"));
    return next >= count || parts.has_failed();
  }

  WaitGroup parts;  // First, so that it is destroyed last.
  int64_t count;
  int64_t chunk;
  Carry carry;
  std::stop_token stop;
  int64_t next = 0;  // Guarded by the pipeline's lock.
};

absl::StatusOr<std::unique_ptr<Pipeline>> Pipeline::Create(cuda::Gpu& gpu) {
  std::unique_ptr<Pipeline> pipeline(new Pipeline());
  FERRY_ASSIGN_OR_RETURN(pipeline->pinned_, gpu.AllocatePinned(kSlotCount * kChunkBytes));
  FERRY_ASSIGN_OR_RETURN(pipeline->on_gpu_, gpu.Allocate(kSlotCount * kChunkBytes));
  const MutexLock lock(pipeline->mutex_);
  for (int64_t offset = 0; offset < kSlotCount * kChunkBytes; offset += kChunkBytes) {
    pipeline->free_.push_back(
        {pipeline->pinned_.get() + offset, pipeline->on_gpu_->data() + offset});
  }
  return pipeline;
}

void Pipeline::Run(int64_t count, int64_t chunk, Carry carry, std::stop_token stop, Done done) {
  const auto flow = std::make_shared<Flow>(
      Flow{WaitGroup(std::move(done)), count, chunk, std::move(carry), std::move(stop)});
  {
    const MutexLock lock(mutex_);
    waiting_.push_back(flow);
  }
  Dispatch();
}

// Gives each free slot to the next flow in turn.
void Pipeline::Dispatch() {
  while (true) {
    FlowPtr flow;  // Before the lock, since dropping it may end the op.
    MutexLock lock(mutex_);
    if (free_.empty() || waiting_.empty()) return;
    flow = std::move(waiting_.front());
    waiting_.pop_front();
    if (flow->IsOver()) continue;
    const int64_t begin = flow->next;
    const int64_t end = flow->next = std::min(flow->count, begin + flow->chunk);
    if (end < flow->count) waiting_.push_back(flow);
    const Slot slot = free_.back();
    free_.pop_back();
    lock.unlock();

    flow->carry(begin, end, slot, [this, slot, flow](const absl::Status& outcome) mutable {
      flow->parts.Add(outcome);
      {
        const MutexLock relock(mutex_);
        free_.push_back(slot);
      }
      Dispatch();
      flow = nullptr;
    });
  }
}

}  // namespace ferry::server
