#include "client/cpp/staging.h"

#include <algorithm>

#include "client/cpp/handle.h"
#include "kernels/copy/strided_copy.h"

namespace ferry::internal {

Staging::~Staging() {
  for (const auto claim : claims_) stager_->connection()->claims().Remove(claim);
  released_.set_value();
}

void Staging::Add(const Operand& operand, Use use, v1::TensorRef& ref) {
  if (!status_.ok()) return;
  absl::StatusOr<Operand> resolved = stager_->Resolve(operand, use != Use::kRead, timeout_);
  if (!resolved.ok()) {
    status_ = resolved.status();
  } else if (auto* tensor = std::get_if<Tensor>(&*resolved)) {
    status_ = tensor->Encode(*stager_->connection(), ref, timeout_);
    in_place_.push_back(std::move(*tensor));
  } else {
    staged_.push_back({std::get<Array>(*std::move(resolved)), use, &ref});
  }
}

void Staging::Add(const Parts& parts, Use use, v1::Parts& proto) {
  if (parts.whole) Add(*parts.whole, use, *proto.mutable_tensor());
  proto.mutable_splits()->Add(parts.splits.begin(), parts.splits.end());
  for (const Operand& part : parts.list) Add(part, use, *proto.add_list());
}

absl::Status Staging::CheckOutputsApart() const {
  std::vector<std::pair<Extent, const Array*>> outputs;
  for (const Staged& staged : staged_) {
    if (staged.use != Use::kRead) outputs.emplace_back(ExtentOf(staged.array), &staged.array);
  }
  std::ranges::sort(outputs, {}, [](const auto& output) { return output.first.begin; });
  for (auto low = outputs.begin(); low != outputs.end(); ++low) {
    for (auto high = low + 1; high != outputs.end() && high->first.begin < low->first.end; ++high) {
      if (!Overlap(*low->second, *high->second)) continue;
      return InvalidArgument("the outputs %s and %s overlap; give each its own memory",
                             low->second->ToString(), high->second->ToString());
    }
  }
  return absl::OkStatus();
}

absl::Status Staging::Commit() {
  if (!status_.ok() || empty()) return status_;
  FERRY_RETURN_IF_ERROR(CheckOutputsApart());
  constexpr int64_t kAlignment = 64;
  std::vector<int64_t> starts = {0};
  for (const Staged& staged : staged_) {
    const int64_t padded = (staged.array.nbytes() + kAlignment - 1) / kAlignment * kAlignment;
    starts.push_back(std::min(starts.back() + padded, kMaxElements));  // No budget has that much.
  }
  FERRY_ASSIGN_OR_RETURN(buffer_, stager_->TakeBuffer(starts.back()));
  // No op has the buffer, so there is nothing to wait for.
  if (stager_->connection()->mapper() != nullptr) {
    FERRY_ASSIGN_OR_RETURN(const Pinned pinned, buffer_->handle_->Pin());
    mapped_ = pinned.data;
  }

  const std::shared_future<void> released = released_.get_future();
  for (auto start = starts.begin(); auto& [array, use, ref, slot] : staged_) {
    const int64_t offset = *start++;
    FERRY_ASSIGN_OR_RETURN(slot,
                           buffer_->View(offset / SizeOf(array.dtype), array.shape, array.dtype));
    *ref = slot->Ref();
    if (use != Use::kRead) claims_.push_back(stager_->connection()->claims().Add(array, released));
    if (use == Use::kWrite) continue;
    if (mapped_ == nullptr) {
      FERRY_RETURN_IF_ERROR(Upload(array, *slot));
    } else {
      StridedCopy(array).Pack(0, array.numel(), mapped_.get() + offset);
    }
  }
  return absl::OkStatus();
}

absl::Status Staging::Finish() {
  for (const auto& [array, use, ref, slot] : staged_) {
    if (use == Use::kRead) continue;
    if (mapped_ == nullptr) {
      FERRY_RETURN_IF_ERROR(Download(*slot, array));
    } else {
      StridedCopy(array).Unpack(mapped_.get() + slot->window_->offset_bytes, 0, array.numel());
    }
  }
  // Only now: after an interruption, the daemon might still be using it.
  if (buffer_) stager_->ReturnBuffer(*buffer_);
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
