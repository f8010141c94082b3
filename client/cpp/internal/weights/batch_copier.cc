#include "client/cpp/internal/weights/batch_copier.h"

#include <algorithm>
#include <atomic>
#include <system_error>
#include <thread>

#include "client/cpp/internal/weights/state_dict.h"
#include "core/cast_check.h"
#include "core/os/pages.h"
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
    if (!client_.is_local() || tensor->device() != "cpu") return nullptr;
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
                                          .owner = std::make_shared<Mapping>(mapping)});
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
  batches_ = Batches(client_.is_local() && bytes.device() == "cpu");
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

absl::Status BatchCopier::Run() {
  for (const Batch batch : batches_) {
    const Item& item = batch[0];
    if (item.array != nullptr) {
      FERRY_RETURN_IF_ERROR(CopyBatch(batch, windows_.at(item.array->gpu)));
      continue;
    }
    FERRY_ASSIGN_OR_RETURN(const Tensor slot, bytes_->View(item.offset / SizeOf(item.dtype),
                                                           ShapeOf(*item.operand), item.dtype));
    FERRY_RETURN_IF_ERROR(direction_ == Direction::kIn ? client_.Copy(*item.operand, slot)
                                                       : client_.Copy(slot, *item.operand));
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

absl::Status BatchCopier::CopyBatch(Batch batch, const Window& window) {
  const Tensor& bytes = *bytes_;
  const int64_t first = window.is_the_bytes ? 0 : batch[0].offset;
  const int64_t size = batch.back().end() - first;
  const auto exchange = [&]() -> absl::Status {
    if (window.is_the_bytes) return absl::OkStatus();
    FERRY_ASSIGN_OR_RETURN(const Tensor range, bytes.View(first, {size}));
    const bool in = direction_ == Direction::kIn;
    if (!window.tensor) return in ? range.Write(window.data, size) : range.Read(window.data, size);
    FERRY_ASSIGN_OR_RETURN(const Tensor own, window.tensor->View(0, {size}));
    return in ? client_.Copy(own, range) : client_.Copy(range, own);
  };
  if (direction_ == Direction::kOut) FERRY_RETURN_IF_ERROR(exchange());
  if (batch[0].array->gpu) {
    FERRY_RETURN_IF_ERROR(CopyOnGpu(batch, window.data, first));
  } else {
    CopyOnHost(batch, window.data, first);
  }
  return direction_ == Direction::kIn ? exchange() : absl::OkStatus();
}

// In the caller's stream. The daemon's ops on a mapped tensor come after that.
absl::Status BatchCopier::CopyOnGpu(Batch batch, std::byte* data, int64_t first) {
  Gpus& gpus = stager_.connection()->gpus();
  FERRY_ASSIGN_OR_RETURN(cuda::Gpu* const gpu, gpus.Find(*batch[0].array->gpu));
  FERRY_ASSIGN_OR_RETURN(const auto stream, gpus.CallersStream(*gpu));
  for (const Item& item : batch) {
    const Array& array = *item.array;
    std::byte* const dense = data + item.offset - first;
    if (direction_ == Direction::kOut) {
      FERRY_RETURN_IF_ERROR(cuda::Unpack(*stream, dense, array));
    } else if (array.dtype == item.dtype) {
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
