#include "client/cpp/internal/staging/array_intervals.h"

#include "client/cpp/internal/staging/staging_area.h"
#include "core/os/parallel.h"
#include "kernels/copy/cuda_copy.h"
#include "kernels/copy/strided_copy.h"
#include "kernels/intervals/cuda_intervals.h"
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
    return ForEachRange(plan.packed_count(), width, [&](int64_t begin, int64_t end) {
      CopyIntervals(plan, static_cast<std::byte*>(whole.data), bytes, width, begin, end,
                    StoreHintFor(packed.nbytes()));
    });
  }
  const StridedCopy copy(whole);
  for (auto run = plan.runs().begin(); run + 1 != plan.runs().end(); ++run) {
    const int64_t end = run->whole_offset + run[1].packed_offset - run->packed_offset;
    std::byte* const dense = bytes + run->packed_offset * width;
    IsSlice(plan) ? copy.Pack(run->whole_offset, end, dense)
                  : copy.Unpack(dense, run->whole_offset, end);
  }
}

// `scratch` has room for the plan, and behind that for a dense copy of `packed` if it has strides.
absl::Status QueueOnGpu(cuda::Stream& stream, const IntervalPlan& plan, const Array& whole,
                        const Array& packed, std::byte* scratch) {
  const absl::Span<const IntervalPlan::Run> runs = plan.runs();
  const auto plan_bytes = static_cast<int64_t>(runs.size() * sizeof(runs[0]));
  FERRY_RETURN_IF_ERROR(
      stream.Copy(scratch, reinterpret_cast<const std::byte*>(runs.data()), plan_bytes));
  const bool strided = !IsDense(packed);
  std::byte* const dense = strided ? scratch + plan_bytes : static_cast<std::byte*>(packed.data);
  if (strided && !IsSlice(plan)) FERRY_RETURN_IF_ERROR(cuda::Pack(stream, packed, dense));
  FERRY_RETURN_IF_ERROR(cuda::CopyIntervals(stream, plan.direction(), runs, scratch, whole, dense));
  return strided && IsSlice(plan) ? cuda::Unpack(stream, dense, packed) : absl::OkStatus();
}

absl::Status CopyOnGpu(Stager& stager, const IntervalPlan& plan, const Array& whole,
                       const Array& packed) {
  Gpus& gpus = stager.connection()->gpus();
  FERRY_ASSIGN_OR_RETURN(cuda::Gpu* const gpu, gpus.Find(*whole.gpu));
  FERRY_ASSIGN_OR_RETURN(const auto stream, gpus.CallersStream(*gpu));
  const int64_t size = std::ssize(plan.runs()) * int64_t{sizeof(IntervalPlan::Run)} +
                       (IsDense(packed) ? 0 : packed.nbytes());
  FERRY_ASSIGN_OR_RETURN(Stager::Buffer scratch, stager.TakeBuffer(size, gpu));
  absl::Status status = QueueOnGpu(*stream, plan, whole, packed, scratch.mapped.get());
  status.Update(stream->Synchronize());
  stager.ReturnBuffer(std::move(scratch));
  return status;
}

absl::Status CopyWithArray(Stager& stager, const IntervalPlan& plan, const Array& whole,
                           const Array& packed) {
  if (Overlap(whole, packed)) {
    return InvalidArgument("the source and the destination overlap; use separate memory");
  }
  if (whole.gpu) return CopyOnGpu(stager, plan, whole, packed);
  if (IsDense(packed)) {
    CopyDense(plan, whole, packed);
    return absl::OkStatus();
  }
  FERRY_ASSIGN_OR_RETURN(const Array dense, Array::Allocate(packed.dtype, packed.shape));
  auto* const bytes = static_cast<std::byte*>(dense.data);
  if (!IsSlice(plan)) PackOnHost(packed, bytes);
  CopyDense(plan, whole, dense);
  if (IsSlice(plan)) UnpackOnHost(bytes, packed);
  return absl::OkStatus();
}

}  // namespace

absl::Status CopyArrayIntervals(Stager& stager, const IntervalPlan& plan, const Array& whole,
                                const Operand& packed) {
  const auto* tensor = std::get_if<Tensor>(&packed);
  Array array =
      tensor ? Array{.dtype = tensor->dtype(), .shape = tensor->shape()} : std::get<Array>(packed);
  FERRY_RETURN_IF_ERROR(IsSlice(plan) ? CheckSameDType(whole.dtype, array.dtype)
                                      : CheckSameDType(array.dtype, whole.dtype));
  FERRY_RETURN_IF_ERROR(plan.CheckPacked(array.dtype, array.shape));
  const bool is_local = stager.connection()->mapper() != nullptr;
  if (whole.gpu && !is_local) return stager.connection()->gpus().Find(*whole.gpu).status();
  if (const std::string other = tensor ? tensor->device() : array.device();
      other != whole.device()) {
    return IsSlice(plan) ? DevicesDifferError(whole.device(), other)
                         : DevicesDifferError(other, whole.device());
  }
  if (tensor == nullptr) return CopyWithArray(stager, plan, whole, array);

  if (IsSlice(plan) && tensor->read_only()) return ReadOnlyError();
  if (is_local) {
    FERRY_ASSIGN_OR_RETURN(const Mapping mapping, tensor->Map());
    FERRY_RETURN_IF_ERROR(CheckViewBounds(0, array.nbytes(), mapping.size()));
    array.data = mapping.data();
    return CopyWithArray(stager, plan, whole, array);
  }
  FERRY_ASSIGN_OR_RETURN(array, Array::Allocate(array.dtype, array.shape));
  if (!IsSlice(plan)) FERRY_RETURN_IF_ERROR(Download(*tensor, array));
  CopyDense(plan, whole, array);
  return IsSlice(plan) ? Upload(array, *tensor) : absl::OkStatus();
}

}  // namespace ferry::internal
