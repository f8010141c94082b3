#include "client/cpp/internal/weights/packed_state.h"

#include "client/cpp/internal/memory/handle.h"
#include "client/cpp/internal/weights/state_dict.h"
#include "core/cast_check.h"

namespace ferry::internal {

absl::StatusOr<const Array*> PackedState::Reach(const Operand& operand) {
  const bool writing = use_ == Use::kFetch;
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
    if (array->gpu) FERRY_RETURN_IF_ERROR(gpus().Find(*array->gpu).status());
    if (!tensor) return array;
  }
  FERRY_ASSIGN_OR_RETURN(const Mapping mapping, tensor->MapWhenReady(writing));
  if (array != nullptr) return array;
  return &mapped_tensors_.emplace_back(Array{.data = mapping.data(),
                                             .dtype = tensor->dtype(),
                                             .shape = tensor->shape(),
                                             .owner = std::make_shared<Mapping>(mapping),
                                             .gpu = mapping.gpu()});
}

absl::Status PackedState::Add(const Operand& operand, int64_t offset, DType dtype) {
  FERRY_RETURN_IF_ERROR(CheckCast(DTypeOf(operand), dtype));
  FERRY_ASSIGN_OR_RETURN(const Array* array, Reach(operand));
  const int64_t size = CountOf(operand) * SizeOf(dtype);
  if (size > 0) entries_.push_back({{array, offset, size, dtype}, &operand});
  return absl::OkStatus();
}

std::map<std::optional<int>, std::vector<PackedArray>> PackedState::ArraysByDevice() const {
  std::map<std::optional<int>, std::vector<PackedArray>> arrays;
  for (const auto& [packed, operand] : entries_) {
    if (packed.array != nullptr) arrays[packed.array->gpu].push_back(packed);
  }
  return arrays;
}

absl::StatusOr<Pinned> PackedState::Pin(const Tensor& bytes) {
  return bytes.handle_->Pin(Handle::User::kWeightSync);
}

absl::Status PackedState::CopyByDaemon(const Entry& entry, const Tensor& bytes) const {
  const auto& [packed, operand] = entry;
  FERRY_ASSIGN_OR_RETURN(const Tensor place, bytes.View(packed.offset / SizeOf(packed.dtype),
                                                        ShapeOf(*operand), packed.dtype));
  return use_ == Use::kPublish ? client_.Copy(*operand, place) : client_.Copy(place, *operand);
}

}  // namespace ferry::internal
