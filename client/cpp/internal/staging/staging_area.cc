#include "client/cpp/internal/staging/staging_area.h"

#include <algorithm>
#include <atomic>
#include <tuple>

#include "absl/time/clock.h"
#include "client/cpp/internal/memory/deferred_free.h"
#include "core/os/parallel.h"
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
  const int64_t count_offset = RoundUp(size, kAlignment);
  if (staged_bytes_ref_ != nullptr) size = count_offset + kAlignment;
  FERRY_ASSIGN_OR_RETURN(buffer_, stager_.TakeBuffer(size, gpu_));
  if (staged_bytes_ref_ != nullptr) {
    FERRY_ASSIGN_OR_RETURN(const Tensor count,
                           buffer_->tensor.View(count_offset / 8, {1}, DType::kInt64));
    *staged_bytes_ref_ = count.Ref();
    staged_bytes_ = reinterpret_cast<int64_t*>(buffer_->mapped.get() + count_offset);
    *staged_bytes_ = 0;
  }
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
    if (use == Use::kWrite || staged_bytes_ != nullptr) continue;
    if (gpu_ != nullptr) {
      FERRY_RETURN_IF_ERROR(cuda::Pack(*stream, array, buffer_->mapped.get() + offset));
    } else if (buffer_->mapped == nullptr) {
      FERRY_RETURN_IF_ERROR(Upload(array, *slot));
    } else {
      PackOnHost(array, buffer_->mapped.get() + offset);
    }
  }
  if (gpu_ == nullptr) return absl::OkStatus();
  // With nothing to wait for, the daemon need not poll an event.
  FERRY_ASSIGN_OR_RETURN(const bool is_idle, stream->IsIdle());
  if (is_idle) return absl::OkStatus();
  if (lane_->ready == nullptr) return stream->Synchronize();
  task.add_wait_event_ids(lane_->ready_id);
  return stream->Record(*lane_->ready);
}

// The stretches grow, so that the op starts soon, and the later ones are worth several threads.
void StagingArea::CopyInLate() {
  const Array& array = staged_[0].array;
  const StridedCopy copy(array, StoreHintFor(array.nbytes()));
  const int64_t width = SizeOf(array.dtype);
  std::byte* const dense = buffer_->mapped.get() + staged_[0].offset;
  for (int64_t done = 0; done < array.numel();) {
    const int64_t count = std::min(std::max(done, kPartBytes / width), array.numel() - done);
    ForEachRange(count, width, [&](int64_t begin, int64_t end) {
      copy.Pack(done + begin, done + end, dense + (done + begin) * width);
    });
    done += count;
    std::atomic_ref(*staged_bytes_).store(done * width, std::memory_order_release);
  }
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
      UnpackOnHost(buffer_->mapped.get() + offset, array);
    }
  }
  // Reuse the buffer only after success: after an interruption, the daemon may still be using it.
  if (buffer_) stager_.ReturnBuffer(*buffer_);
  return absl::OkStatus();
}

absl::Status CheckApart(absl::Span<const Array* const> outputs) {
  std::vector<std::pair<Extent, const Array*>> sorted;
  for (const Array* output : outputs) sorted.emplace_back(ExtentOf(*output), output);
  std::ranges::sort(sorted, {}, [](const auto& output) { return output.first.begin; });
  for (auto low = sorted.begin(); low != sorted.end(); ++low) {
    for (auto high = low + 1; high != sorted.end() && high->first.begin < low->first.end; ++high) {
      if (!Overlap(*low->second, *high->second)) continue;
      return InvalidArgument("the outputs %s and %s overlap; give each its own memory",
                             low->second->ToString(), high->second->ToString());
    }
  }
  return absl::OkStatus();
}

void PackOnHost(const Array& array, std::byte* dense) {
  const StridedCopy copy(array, StoreHintFor(array.nbytes()));
  const int64_t width = SizeOf(array.dtype);
  ForEachRange(array.numel(), width,
               [&](int64_t begin, int64_t end) { copy.Pack(begin, end, dense + begin * width); });
}

void UnpackOnHost(const std::byte* dense, const Array& array) {
  const StridedCopy copy(array, StoreHintFor(array.nbytes()));
  const int64_t width = SizeOf(array.dtype);
  ForEachRange(array.numel(), width,
               [&](int64_t begin, int64_t end) { copy.Unpack(dense + begin * width, begin, end); });
}

absl::Status Upload(const Array& array, const Tensor& tensor) {
  if (IsDense(array)) return tensor.Write(array.data, array.nbytes());
  FERRY_ASSIGN_OR_RETURN(const Array dense, Array::Allocate(array.dtype, array.shape));
  PackOnHost(array, static_cast<std::byte*>(dense.data));
  return tensor.Write(dense.data, dense.nbytes());
}

absl::Status Download(const Tensor& tensor, const Array& array) {
  if (IsDense(array)) return tensor.Read(array.data, array.nbytes());
  FERRY_ASSIGN_OR_RETURN(const Array dense, Array::Allocate(array.dtype, array.shape));
  FERRY_RETURN_IF_ERROR(tensor.Read(dense.data, dense.nbytes()));
  UnpackOnHost(static_cast<const std::byte*>(dense.data), array);
  return absl::OkStatus();
}

}  // namespace ferry::internal
