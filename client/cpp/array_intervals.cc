#include "client/cpp/array_intervals.h"

#include "client/cpp/staging.h"
#include "kernels/copy/strided_copy.h"
#include "kernels/intervals/intervals.h"

namespace ferry::internal {
namespace {

bool IsSlice(const IntervalPlan& plan) {
  return plan.direction() == IntervalPlan::Direction::kSlice;
}

void CopyDense(const IntervalPlan& plan, const Array& whole, const Array& packed) {
  auto* const bytes = static_cast<std::byte*>(packed.data);
  const int64_t width = SizeOf(whole.dtype);
  if (IsDense(whole)) {
    return CopyIntervals(plan, static_cast<std::byte*>(whole.data), bytes, width, 0,
                         plan.packed_count(), StoreHintFor(packed.nbytes()));
  }
  const StridedCopy copy(whole);
  for (auto run = plan.runs().begin(); run + 1 != plan.runs().end(); ++run) {
    const int64_t end = run->whole_offset + run[1].packed_offset - run->packed_offset;
    std::byte* const dense = bytes + run->packed_offset * width;
    IsSlice(plan) ? copy.Pack(run->whole_offset, end, dense)
                  : copy.Unpack(dense, run->whole_offset, end);
  }
}

absl::Status CopyWithArray(const IntervalPlan& plan, const Array& whole, const Array& packed) {
  if (Overlap(whole, packed)) {
    return InvalidArgument("the source and the destination overlap; use separate memory");
  }
  if (IsDense(packed)) {
    CopyDense(plan, whole, packed);
    return absl::OkStatus();
  }
  FERRY_ASSIGN_OR_RETURN(const Array dense, Array::Allocate(packed.dtype, packed.shape));
  auto* const bytes = static_cast<std::byte*>(dense.data);
  if (!IsSlice(plan)) StridedCopy(packed).Pack(0, packed.numel(), bytes);
  CopyDense(plan, whole, dense);
  if (IsSlice(plan)) StridedCopy(packed).Unpack(bytes, 0, packed.numel());
  return absl::OkStatus();
}

}  // namespace

absl::Status CopyArrayIntervals(const IntervalPlan& plan, const Array& whole, const Operand& packed,
                                bool mappable) {
  const auto* tensor = std::get_if<Tensor>(&packed);
  Array array =
      tensor ? Array{.dtype = tensor->dtype(), .shape = tensor->shape()} : std::get<Array>(packed);
  FERRY_RETURN_IF_ERROR(IsSlice(plan) ? CheckSameDType(whole.dtype, array.dtype)
                                      : CheckSameDType(array.dtype, whole.dtype));
  FERRY_RETURN_IF_ERROR(plan.CheckPacked(array.dtype, array.shape));
  if (tensor == nullptr) return CopyWithArray(plan, whole, array);

  if (IsSlice(plan) && tensor->read_only()) return ReadOnlyError();
  if (mappable) {
    FERRY_ASSIGN_OR_RETURN(const Mapping mapping, tensor->Map());
    FERRY_RETURN_IF_ERROR(CheckViewBounds(0, array.nbytes(), mapping.size()));
    array.data = mapping.data();
    return CopyWithArray(plan, whole, array);
  }
  FERRY_ASSIGN_OR_RETURN(array, Array::Allocate(array.dtype, array.shape));
  if (!IsSlice(plan)) FERRY_RETURN_IF_ERROR(Download(*tensor, array));
  CopyDense(plan, whole, array);
  return IsSlice(plan) ? Upload(array, *tensor) : absl::OkStatus();
}

}  // namespace ferry::internal
