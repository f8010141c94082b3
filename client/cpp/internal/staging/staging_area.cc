#include "client/cpp/internal/staging/staging_area.h"

#include <algorithm>
#include <tuple>

#include "absl/time/clock.h"
#include "client/cpp/internal/memory/deferred_free.h"
#include "core/rounding.h"
#include "kernels/copy/cuda_copy.h"
#include "kernels/copy/strided_copy.h"

namespace ferry::internal {

StagingArea::~StagingArea() {
  if (lane_ == nullptr) return;
  if (copying_back_) StopWaitingForTheDaemon();
  // The op has failed, and the caller's stream may not have reached our copies yet.
  DropWhenIdle(*gpu_,
               std::make_shared<std::tuple<decltype(staged_), decltype(buffer_), decltype(lane_)>>(
                   std::move(staged_), std::move(buffer_), std::move(lane_)));
}

// A daemon that has died, or whose GPU has failed, never completes its event, and the program's
// stream would wait for ever. Recording the event here takes its place.
void StagingArea::StopWaitingForTheDaemon() {
  const auto has_landed = [this] { return lane_->landed->IsComplete().value_or(true); };
  if (lane_->done == nullptr || has_landed()) return;
  if (const auto spare = gpu_->NewStream(); spare.ok())
    (*spare)->Record(*lane_->done).IgnoreError();
  const absl::Time deadline = absl::Now() + absl::Seconds(5);
  while (!has_landed() && absl::Now() < deadline) absl::SleepFor(absl::Milliseconds(1));
}

absl::Status StagingArea::Allocate() {
  if (staged_.empty()) return absl::OkStatus();
  constexpr int64_t kAlignment = 64;
  int64_t size = 0;
  for (const Staged* previous = nullptr; Staged & staged : staged_) {
    // On a GPU the parts of a list stay back to back, which lets NCCL take them in one call.
    const bool adjoins = gpu_ != nullptr && previous != nullptr && previous->use == staged.use &&
                         previous->array.dtype == staged.array.dtype;
    staged.offset = adjoins ? size : RoundUp(size, kAlignment);
    previous = &staged;
    size = std::min(staged.offset + staged.array.nbytes(), kMaxElements);  // Avoids overflow.
  }
  FERRY_ASSIGN_OR_RETURN(buffer_, stager_.TakeBuffer(size, gpu_));
  for (auto& [array, use, ref, offset, slot] : staged_) {
    FERRY_ASSIGN_OR_RETURN(
        slot, buffer_->tensor.View(offset / SizeOf(array.dtype), array.shape, array.dtype));
  }
  return absl::OkStatus();
}

absl::Status StagingArea::CopyIn(v1::TaskOptions& task) {
  std::unique_ptr<cuda::Stream> stream;
  if (gpu_ != nullptr) {
    Gpus& gpus = stager_.connection()->gpus();
    FERRY_ASSIGN_OR_RETURN(stream, gpus.CallersStream(*gpu_));
    FERRY_ASSIGN_OR_RETURN(lane_, gpus.TakeLane(*gpu_));
  }
  for (const auto& [array, use, ref, offset, slot] : staged_) {
    if (use == Use::kWrite) continue;
    if (gpu_ != nullptr) {
      FERRY_RETURN_IF_ERROR(cuda::Pack(*stream, array, buffer_->mapped.get() + offset));
    } else if (buffer_->mapped == nullptr) {
      FERRY_RETURN_IF_ERROR(Upload(array, *slot));
    } else {
      StridedCopy(array).Pack(0, array.numel(), buffer_->mapped.get() + offset);
    }
  }
  if (gpu_ == nullptr) return absl::OkStatus();
  if (lane_->ready == nullptr) return stream->Synchronize();
  task.add_wait_event_ids(lane_->ready_id);
  return stream->Record(*lane_->ready);
}

absl::Status StagingArea::CopyBackWhenDone() {
  FERRY_RETURN_IF_ERROR(lane_->stream->Wait(*lane_->done));
  return QueueCopiesBack();
}

absl::Status StagingArea::QueueCopiesBack() {
  for (const auto& [array, use, ref, offset, slot] : staged_) {
    if (use == Use::kRead) continue;
    FERRY_RETURN_IF_ERROR(cuda::Unpack(*lane_->stream, buffer_->mapped.get() + offset, array));
  }
  FERRY_RETURN_IF_ERROR(lane_->stream->Record(*lane_->landed));
  copying_back_ = true;
  return absl::OkStatus();
}

absl::Status StagingArea::Finish() {
  if (gpu_ != nullptr) {
    const bool has_outputs =
        std::ranges::any_of(staged_, [](const Staged& staged) { return staged.use != Use::kRead; });
    if (has_outputs && !copying_back_) FERRY_RETURN_IF_ERROR(QueueCopiesBack());
    if (copying_back_) FERRY_RETURN_IF_ERROR(lane_->stream->Synchronize());
    lane_ = nullptr;
  }
  for (const auto& [array, use, ref, offset, slot] : staged_) {
    if (gpu_ != nullptr || use == Use::kRead) continue;
    if (buffer_->mapped == nullptr) {
      FERRY_RETURN_IF_ERROR(Download(*slot, array));
    } else {
      StridedCopy(array).Unpack(buffer_->mapped.get() + offset, 0, array.numel());
    }
  }
  // Reuse the buffer only after success: after an interruption, the daemon may still be using it.
  if (buffer_) stager_.ReturnBuffer(*buffer_);
  return absl::OkStatus();
}

absl::Status Upload(const Array& array, const Tensor& tensor) {
  if (IsDense(array)) return tensor.Write(array.data, array.nbytes());
  FERRY_ASSIGN_OR_RETURN(const Array dense, Array::Allocate(array.dtype, array.shape));
  StridedCopy(array).Pack(0, array.numel(), static_cast<std::byte*>(dense.data));
  return tensor.Write(dense.data, dense.nbytes());
}

absl::Status Download(const Tensor& tensor, const Array& array) {
  if (IsDense(array)) return tensor.Read(array.data, array.nbytes());
  FERRY_ASSIGN_OR_RETURN(const Array dense, Array::Allocate(array.dtype, array.shape));
  FERRY_RETURN_IF_ERROR(tensor.Read(dense.data, dense.nbytes()));
  StridedCopy(array).Unpack(static_cast<const std::byte*>(dense.data), 0, array.numel());
  return absl::OkStatus();
}

}  // namespace ferry::internal
