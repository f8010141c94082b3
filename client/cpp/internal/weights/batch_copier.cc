#include "client/cpp/internal/weights/batch_copier.h"

#include <algorithm>
#include <atomic>
#include <system_error>
#include <thread>

#include "client/cpp/internal/weights/state_dict.h"
#include "core/cast_check.h"
#include "core/os/pages.h"
#include "core/rounding.h"
#include "kernels/cast/cast.h"
#include "kernels/cast/cuda_cast.h"
#include "kernels/copy/copy.h"
#include "kernels/copy/cuda_copy.h"
#include "kernels/copy/strided_copy.h"

namespace ferry::internal {
namespace {

// Of a batch, unless one array that is not dense is larger.
constexpr int64_t kWindowBytes = 64 * kMiB;

// On the host, a few threads share the work in parts of about this size.
constexpr int64_t kPartBytes = 4 * kMiB;
constexpr int64_t kMostThreads = 4;

bool IsPlain(const Array& array) {
  return IsDense(array) && reinterpret_cast<uintptr_t>(array.data) % SizeOf(array.dtype) == 0;
}

void PackWithCast(const Array& array, DType dtype, std::byte* dense, StoreHint hint) {
  if (IsPlain(array)) {
    return CastRun(array.dtype, static_cast<std::byte*>(array.data), dtype, dense, array.numel(),
                   hint);
  }
  const int64_t step = std::min<int64_t>(array.numel(), 64 * kKiB);
  std::vector<std::byte> packed(step * SizeOf(array.dtype));
  const StridedCopy copy(array);
  for (int64_t first = 0; first < array.numel(); first += step) {
    const int64_t count = std::min(step, array.numel() - first);
    copy.Pack(first, first + count, packed.data());
    CastRun(array.dtype, packed.data(), dtype, dense + first * SizeOf(dtype), count, hint);
  }
}

}  // namespace

// Returns null if only the daemon can copy it.
absl::StatusOr<const Array*> BatchCopier::Reach(const Operand& operand) {
  const bool writing = direction_ == Direction::kOut;
  const auto* array = std::get_if<Array>(&operand);
  std::optional<Tensor> tensor;
  if (array == nullptr) {
    tensor = std::get<Tensor>(operand);
    if (writing && tensor->read_only()) return ReadOnlyError();
    FERRY_RETURN_IF_ERROR(tensor->Admit(*stager_.connection()));
    // A GPU tensor that the program has mapped outlives the daemon, as its own arrays do.
    const bool is_viewed = writing && tensor->mapped_gpu() != nullptr;
    if (!client_.is_local() || (tensor->device() != "cpu" && !is_viewed)) return nullptr;
  } else {
    FERRY_ASSIGN_OR_RETURN(tensor, stager_.FindTensor(*array, writing));
    if (array->gpu) FERRY_RETURN_IF_ERROR(stager_.connection()->gpus().Find(*array->gpu).status());
    if (!tensor) return array;
  }
  FERRY_ASSIGN_OR_RETURN(const Mapping mapping, tensor->MapWhenReady(writing));
  if (array != nullptr) return array;
  return &made_arrays_.emplace_back(Array{.data = mapping.data(),
                                          .dtype = tensor->dtype(),
                                          .shape = tensor->shape(),
                                          .owner = std::make_shared<Mapping>(mapping),
                                          .gpu = mapping.gpu()});
}

absl::Status BatchCopier::Add(const Operand& operand, int64_t offset, DType dtype) {
  FERRY_RETURN_IF_ERROR(CheckCast(DTypeOf(operand), dtype));
  FERRY_ASSIGN_OR_RETURN(const Array* array, Reach(operand));
  const int64_t count = CountOf(operand);
  const int64_t width = SizeOf(dtype);
  if (count == 0) return absl::OkStatus();
  if (array != nullptr && array->gpu && array->dtype != dtype && !IsPlain(*array)) array = nullptr;
  const int64_t longest = array != nullptr && array->gpu ? kWindowBytes : kPartBytes;
  if (array == nullptr || count * width <= longest || !IsDense(*array)) {
    items_.push_back({array, &operand, offset, count * width, dtype});
    return absl::OkStatus();
  }
  for (int64_t first = 0, step = longest / width; first < count; first += step) {
    Array& part = made_arrays_.emplace_back(*array);
    part.data = static_cast<std::byte*>(part.data) + first * SizeOf(part.dtype);
    part.shape = {std::min(step, count - first)};
    part.strides.clear();
    items_.push_back({&part, &operand, offset + first * width, part.shape[0] * width, dtype});
  }
  return absl::OkStatus();
}

// Neighbours on one device, so that no other item lies between them.
std::vector<BatchCopier::Batch> BatchCopier::Batches(bool is_mapped) {
  if (!std::ranges::is_sorted(items_, {}, &Item::offset)) {
    std::ranges::stable_sort(items_, {}, &Item::offset);
  }
  std::vector<Batch> batches;
  for (const Item& item : items_) {
    const Item* const first = batches.empty() ? nullptr : batches.back().data();
    if (first != nullptr && first->array != nullptr && item.array != nullptr &&
        first->array->gpu == item.array->gpu &&
        (item.end() - first->offset <= kWindowBytes || (is_mapped && !item.array->gpu)) &&
        item.end() >= batches.back().back().end()) {
      batches.back() = {first, batches.back().size() + 1};
    } else {
      batches.emplace_back(&item, 1);
    }
  }
  return batches;
}

absl::Status BatchCopier::Open(const Tensor& bytes) {
  bytes_ = bytes;
  batches_ =
      Batches(direction_ == Direction::kOut || (client_.is_local() && bytes.device() == "cpu"));
  if (direction_ == Direction::kOut) return OpenSource();
  std::map<std::optional<int>, int64_t> sizes;
  for (const Batch batch : batches_) {
    if (batch[0].array == nullptr) continue;
    int64_t& size = sizes[batch[0].array->gpu];
    size = std::max(size, batch.back().end() - batch[0].offset);
  }
  for (const auto& [gpu, size] : sizes) {
    FERRY_ASSIGN_OR_RETURN(windows_[gpu], OpenWindow(gpu, size));
  }
  return absl::OkStatus();
}

absl::Status BatchCopier::OpenSource() {
  std::map<int, int64_t> scratch_sizes;
  bool has_array = false;
  for (const Item& item : items_) {
    has_array |= item.array != nullptr;
    if (item.array == nullptr || !item.array->gpu) continue;
    int64_t& size = scratch_sizes[*item.array->gpu];
    if (!IsDense(*item.array)) size = std::max(size, item.size);
  }
  Gpus& gpus = stager_.connection()->gpus();
  for (const auto& [ordinal, size] : scratch_sizes) {
    FERRY_ASSIGN_OR_RETURN(cuda::Gpu* const gpu, gpus.Find(ordinal));
    FERRY_ASSIGN_OR_RETURN(targets_[ordinal].stream, gpus.CallersStream(*gpu));
    if (size == 0) continue;
    FERRY_ASSIGN_OR_RETURN(const int64_t granularity, gpu->Granularity());
    auto scratch = gpu->Allocate(RoundUp(size, granularity));
    if (absl::IsResourceExhausted(scratch.status()) && gpus.can_free_cache() && gpus.FreeCache()) {
      scratch = gpu->Allocate(RoundUp(size, granularity));
    }
    FERRY_ASSIGN_OR_RETURN(targets_[ordinal].scratch, std::move(scratch));
  }
  if (!has_array) return absl::OkStatus();
  if (client_.is_local()) {
    FERRY_ASSIGN_OR_RETURN(source_, OpenWindow(std::nullopt, bytes_->nbytes()));
    return absl::OkStatus();
  }
  FERRY_ASSIGN_OR_RETURN(const Array own, Array::Allocate(DType::kUInt8, bytes_->shape()));
  source_ = {static_cast<std::byte*>(own.data), own.owner};
  FERRY_RETURN_IF_ERROR(bytes_->Read(own.data, own.nbytes()));
  received_bytes_ = own.nbytes();
  return absl::OkStatus();
}

absl::Status BatchCopier::Run() {
  // These first, since they fail if the daemon dies. The tensors that they write die with it.
  for (const Item& item : items_) {
    if (item.array == nullptr) FERRY_RETURN_IF_ERROR(CopyByDaemon(item));
  }
  absl::Status status;
  for (const Batch batch : batches_) {
    const Array* const array = batch[0].array;
    if (array == nullptr || !status.ok()) continue;
    if (direction_ == Direction::kIn) {
      status = CopyIn(batch, windows_.at(array->gpu));
    } else if (array->gpu) {
      status = CopyOutToGpu(batch);
    } else {
      CopyOnHost(batch, source_.data, 0);
    }
  }
  // The source and the scratch go with this object.
  for (const auto& [gpu, target] : targets_) status.Update(target.stream->Synchronize());
  return status;
}

absl::Status BatchCopier::CopyByDaemon(const Item& item) {
  FERRY_ASSIGN_OR_RETURN(const Tensor slot, bytes_->View(item.offset / SizeOf(item.dtype),
                                                         ShapeOf(*item.operand), item.dtype));
  return direction_ == Direction::kIn ? client_.Copy(*item.operand, slot)
                                      : client_.Copy(slot, *item.operand);
}

absl::Status BatchCopier::CopyOutToGpu(Batch batch) {
  const auto& [stream, scratch] = targets_.at(*batch[0].array->gpu);
  for (const Item& item : batch) {
    const bool is_dense = IsDense(*item.array);
    std::byte* const to = is_dense ? static_cast<std::byte*>(item.array->data) : scratch->data();
    FERRY_RETURN_IF_ERROR(stream->Copy(to, source_.data + item.offset, item.size));
    if (!is_dense) FERRY_RETURN_IF_ERROR(cuda::Unpack(*stream, to, *item.array));
  }
  return absl::OkStatus();
}

absl::StatusOr<BatchCopier::Window> BatchCopier::OpenWindow(std::optional<int> gpu, int64_t size) {
  const Tensor& bytes = *bytes_;
  const std::string device = Array{.gpu = gpu}.device();
  Window window = {.is_the_bytes = client_.is_local() && bytes.device() == device};
  if (!window.is_the_bytes && !gpu) {
    FERRY_ASSIGN_OR_RETURN(const Array own, Array::Allocate(DType::kUInt8, {size}));
    std::fill_n(static_cast<std::byte*>(own.data), size, std::byte{0});  // Its gaps are sent too.
    return Window{static_cast<std::byte*>(own.data), own.owner};
  }
  FERRY_ASSIGN_OR_RETURN(window.tensor, window.is_the_bytes
                                            ? absl::StatusOr<Tensor>(bytes)
                                            : client_.Empty({size}, DType::kUInt8, {device}));
  FERRY_ASSIGN_OR_RETURN(const Mapping mapping, window.tensor->Map());
  window.data = mapping.data();
  window.owner = std::make_shared<Mapping>(mapping);
  return window;
}

absl::Status BatchCopier::CopyIn(Batch batch, const Window& window) {
  const int64_t first = window.is_the_bytes ? 0 : batch[0].offset;
  const int64_t size = batch.back().end() - first;
  if (batch[0].array->gpu) {
    FERRY_RETURN_IF_ERROR(PackOnGpu(batch, window.data, first));
  } else {
    CopyOnHost(batch, window.data, first);
  }
  if (window.is_the_bytes) return absl::OkStatus();
  FERRY_ASSIGN_OR_RETURN(const Tensor range, bytes_->View(first, {size}));
  if (!window.tensor) return range.Write(window.data, size);
  FERRY_ASSIGN_OR_RETURN(const Tensor own, window.tensor->View(0, {size}));
  return client_.Copy(own, range);
}

// In the caller's stream. The daemon's ops on a mapped tensor come after that.
absl::Status BatchCopier::PackOnGpu(Batch batch, std::byte* data, int64_t first) {
  Gpus& gpus = stager_.connection()->gpus();
  FERRY_ASSIGN_OR_RETURN(cuda::Gpu* const gpu, gpus.Find(*batch[0].array->gpu));
  FERRY_ASSIGN_OR_RETURN(const auto stream, gpus.CallersStream(*gpu));
  for (const Item& item : batch) {
    const Array& array = *item.array;
    std::byte* const dense = data + item.offset - first;
    if (array.dtype == item.dtype) {
      FERRY_RETURN_IF_ERROR(cuda::Pack(*stream, array, dense));
    } else {
      FERRY_RETURN_IF_ERROR(
          cuda::Cast(*stream, {static_cast<std::byte*>(array.data), array.dtype, array.shape},
                     {dense, item.dtype, array.shape}));
    }
  }
  return absl::OkStatus();
}

void BatchCopier::CopyOnHost(Batch batch, std::byte* data, int64_t first) const {
  std::vector<Batch> parts;
  for (const Item& item : batch) {
    const bool fits = !parts.empty() && item.end() - parts.back()[0].offset <= kPartBytes;
    fits ? parts.back() = {parts.back().data(), parts.back().size() + 1}
         : parts.emplace_back(&item, 1);
  }
  const StoreHint hint = StoreHintFor(batch.back().end() - batch[0].offset);
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < parts.size(); i = next++) {
      const Batch part = parts[i];
      if (direction_ == Direction::kOut) {
        FaultInForReading(data + part[0].offset - first, part.back().end() - part[0].offset);
      }
      for (const Item& item : part) CopyOne(item, data + item.offset - first, hint);
    }
  };
  std::vector<std::jthread> helpers;
  const int64_t count =
      std::min<int64_t>({kMostThreads, std::thread::hardware_concurrency(), std::ssize(parts) / 2});
  try {
    while (std::ssize(helpers) + 1 < count) helpers.emplace_back(work);
  } catch (const std::system_error&) {
    // It only takes longer.
  }
  work();
}

void BatchCopier::CopyOne(const Item& item, std::byte* dense, StoreHint hint) const {
  const Array& array = *item.array;
  const bool in = direction_ == Direction::kIn;
  if (array.dtype != item.dtype) return PackWithCast(array, item.dtype, dense, hint);
  if (IsDense(array)) {
    auto* const own = static_cast<std::byte*>(array.data);
    return CopyRuns({{in ? own : dense, in ? dense : own, item.size}}, hint);
  }
  const StridedCopy copy(array);
  in ? copy.Pack(0, array.numel(), dense) : copy.Unpack(dense, 0, array.numel());
}

}  // namespace ferry::internal
