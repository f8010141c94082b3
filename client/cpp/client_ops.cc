// The Client's moves, interval ops and FP8 ops.
#include "client/cpp/client.h"
#include "client/cpp/internal/memory/handle.h"
#include "client/cpp/internal/rpc/connection.h"
#include "client/cpp/internal/staging/array_intervals.h"
#include "client/cpp/internal/staging/local_op.h"
#include "client/cpp/internal/staging/staging.h"
#include "core/cast_check.h"
#include "core/wire.h"

namespace ferry {
namespace {

using internal::LocalOp;
using internal::Use;

absl::StatusOr<IntervalPlan> PlanIntervals(const Intervals& intervals, const Array& whole,
                                           IntervalPlan::Direction direction) {
  const auto* tensor = std::get_if<Tensor>(&intervals);
  if (tensor == nullptr) {
    const auto list = std::get<absl::Span<const Interval>>(intervals);
    FERRY_RETURN_IF_ERROR(IntervalPlan::CheckList(DType::kInt64, {std::ssize(list), 2}));
    return IntervalPlan::Make(list, whole.numel(), direction);
  }
  FERRY_RETURN_IF_ERROR(IntervalPlan::CheckList(tensor->dtype(), tensor->shape()));
  std::vector<Interval> list(tensor->numel() / 2);
  FERRY_RETURN_IF_ERROR(tensor->Read(list.data(), std::ssize(list) * int64_t{sizeof(Interval)}));
  return IntervalPlan::Make(list, whole.numel(), direction);
}

// Runs an interval op in this process. `whole` must have been through Stager::Resolve().
absl::Status CopyIntervalsHere(internal::Stager& stager, const Array& whole, const Operand& packed,
                               const Intervals& intervals, IntervalPlan::Direction direction) {
  const bool slicing = direction == IntervalPlan::Direction::kSlice;
  FERRY_ASSIGN_OR_RETURN(const Operand resolved, stager.Resolve(packed, /*for_writing=*/slicing));
  FERRY_ASSIGN_OR_RETURN(const IntervalPlan plan, PlanIntervals(intervals, whole, direction));
  FERRY_RETURN_IF_ERROR(internal::CopyArrayIntervals(stager, plan, whole, resolved));
  return stager.connection()->late_errors().Take();
}

// A new dense array on the device of `like`. On a GPU, the daemon allocates the memory.
absl::StatusOr<Array> NewArray(const Client& client, const Array& like, Shape shape) {
  if (!like.gpu) return Array::Allocate(like.dtype, std::move(shape));
  FERRY_ASSIGN_OR_RETURN(const Tensor tensor, client.Empty(shape, like.dtype, {like.device()}));
  FERRY_ASSIGN_OR_RETURN(const Mapping mapping, tensor.Map());
  return Array{.data = mapping.data(),
               .dtype = like.dtype,
               .shape = shape,
               .owner = std::make_shared<std::pair<Tensor, Mapping>>(tensor, mapping),
               .gpu = like.gpu};
}

absl::Status ConvertFp8Here(LocalOp& op, const Fp8Options& options) {
  FERRY_RETURN_IF_ERROR(
      CheckFp8Options(options.scale != 1, options.scales.has_value(), options.axis.has_value()));
  if (options.scales) {
    FERRY_ASSIGN_OR_RETURN(const ScaledFp8Step step, PlanFp8(op.view(0), op.view(1), options.format,
                                                             op.view(2), {.axis = options.axis}));
    FERRY_ASSIGN_OR_RETURN(const std::vector<float> scales, op.ReadFloats(op.view(2)));
    FERRY_RETURN_IF_ERROR(CheckScaleValues(scales));
    FERRY_RETURN_IF_ERROR(op.Run(step));
  } else {
    FERRY_ASSIGN_OR_RETURN(const Fp8Kernel kernel,
                           PlanFp8(op.view(0), op.view(1), options.format, options.scale));
    FERRY_RETURN_IF_ERROR(op.Run(kernel));
  }
  return op.Finish();
}

}  // namespace

template <typename Request>
absl::StatusOr<v1::Result> Client::CallBetween(
    const Operand& source, const Operand& destination, v1::Call& call, Request& request,
    const std::function<void(internal::Staging&)>& add_more) const {
  internal::Staging staging(stager_);
  staging.Add(source, Use::kRead, *request.mutable_source());
  staging.Add(destination, Use::kWrite, *request.mutable_destination());
  if (add_more) add_more(staging);
  FERRY_RETURN_IF_ERROR(staging.Commit(*request.mutable_task()));
  FERRY_ASSIGN_OR_RETURN(v1::Result result, connection_->Call(std::move(call)));
  FERRY_RETURN_IF_ERROR(staging.Finish());
  return result;
}

absl::Status Client::Conclude(const absl::StatusOr<v1::Result>& result) const {
  return result.ok() ? connection_->late_errors().Take() : result.status();
}

absl::Status Client::Copy(const Operand& source, const Operand& destination) const {
  FERRY_ASSIGN_OR_RETURN(const auto here, LocalOp::Start(*stager_, {{&source, Use::kRead},
                                                                    {&destination, Use::kWrite}}));
  if (here != nullptr) {
    FERRY_RETURN_IF_ERROR(CheckMove(here->view(0), here->view(1)));
    FERRY_RETURN_IF_ERROR(here->Cast(here->view(0), here->view(1)));
    return here->Finish();
  }
  v1::Call call;
  call.mutable_move()->set_keep_source(true);
  return Conclude(CallBetween(source, destination, call, *call.mutable_move()));
}

absl::Status Client::Move(const Tensor& source, const Operand& destination) const {
  v1::Call call;
  FERRY_ASSIGN_OR_RETURN(const v1::Result result,
                         CallBetween(source, destination, call, *call.mutable_move()));
  source.handle_->Update(result.move().source());
  return connection_->late_errors().Take();
}

absl::StatusOr<Tensor> Client::SliceIntervals(const Tensor& source,
                                              const Intervals& intervals) const {
  v1::Call call;
  v1::SliceIntervalsRequest& request = *call.mutable_slice_intervals();
  FERRY_RETURN_IF_ERROR(source.Encode(*connection_, *request.mutable_source()));
  FERRY_ASSIGN_OR_RETURN(const auto list, Encode(intervals, *request.mutable_intervals()));
  FERRY_ASSIGN_OR_RETURN(const v1::Result result, connection_->Call(std::move(call)));
  Tensor packed(connection_, result.slice_intervals().destination());
  FERRY_RETURN_IF_ERROR(connection_->late_errors().Take());
  return packed;
}

absl::StatusOr<Array> Client::SliceIntervals(const Array& source,
                                             const Intervals& intervals) const {
  FERRY_ASSIGN_OR_RETURN(const Operand whole, stager_->Resolve(source, /*for_writing=*/false));
  if (const auto* tensor = std::get_if<Tensor>(&whole)) {
    FERRY_RETURN_IF_ERROR(tensor->MapWhenReady(/*for_writing=*/false).status());
  }
  FERRY_ASSIGN_OR_RETURN(const IntervalPlan plan,
                         PlanIntervals(intervals, source, IntervalPlan::Direction::kSlice));
  if (source.gpu) FERRY_RETURN_IF_ERROR(connection_->gpus().Find(*source.gpu).status());
  FERRY_ASSIGN_OR_RETURN(Array packed, NewArray(*this, source, {plan.packed_count()}));
  FERRY_RETURN_IF_ERROR(internal::CopyArrayIntervals(*stager_, plan, source, packed));
  FERRY_RETURN_IF_ERROR(connection_->late_errors().Take());
  return packed;
}

absl::Status Client::SliceIntervals(const Operand& source, const Intervals& intervals,
                                    const Operand& out) const {
  FERRY_ASSIGN_OR_RETURN(const Operand whole, stager_->Resolve(source, /*for_writing=*/false));
  if (const auto* array = std::get_if<Array>(&whole)) {
    return CopyIntervalsHere(*stager_, *array, out, intervals, IntervalPlan::Direction::kSlice);
  }
  v1::Call call;
  v1::SliceIntervalsRequest& request = *call.mutable_slice_intervals();
  FERRY_ASSIGN_OR_RETURN(const auto list, Encode(intervals, *request.mutable_intervals()));
  return Conclude(CallBetween(whole, out, call, request));
}

absl::Status Client::SetIntervals(const Operand& source, const Operand& destination,
                                  const Intervals& intervals) const {
  FERRY_ASSIGN_OR_RETURN(const Operand whole, stager_->Resolve(destination, /*for_writing=*/true));
  if (const auto* array = std::get_if<Array>(&whole)) {
    return CopyIntervalsHere(*stager_, *array, source, intervals, IntervalPlan::Direction::kSet);
  }
  v1::Call call;
  v1::SetIntervalsRequest& request = *call.mutable_set_intervals();
  FERRY_ASSIGN_OR_RETURN(const auto list, Encode(intervals, *request.mutable_intervals()));
  return Conclude(CallBetween(source, whole, call, request));
}

absl::StatusOr<Tensor> Client::UploadIntervals(absl::Span<const Interval> intervals) const {
  const int64_t count = std::ssize(intervals);
  return FromBytes(intervals.data(), count * int64_t{sizeof(Interval)}, {count, 2}, DType::kInt64);
}

absl::StatusOr<std::optional<Tensor>> Client::Encode(const Intervals& intervals,
                                                     v1::Intervals& proto) const {
  if (const auto* tensor = std::get_if<Tensor>(&intervals)) {
    FERRY_RETURN_IF_ERROR(tensor->Encode(*connection_, *proto.mutable_tensor()));
    return *tensor;
  }
  const auto list = std::get<absl::Span<const Interval>>(intervals);
  // Past this, the round trips of an upload cost less than encoding the list.
  if (constexpr size_t kLongestInline = 16384; list.size() > kLongestInline) {
    FERRY_ASSIGN_OR_RETURN(const Tensor uploaded, UploadIntervals(list));
    return Encode(uploaded, proto);
  }
  for (const Interval& interval : list) {
    proto.add_bounds(interval.start);
    proto.add_bounds(interval.end);
  }
  return std::nullopt;
}

absl::Status Client::ConvertFp8(const Operand& source, const Operand& destination,
                                const Fp8Options& options) const {
  FERRY_ASSIGN_OR_RETURN(
      const auto here,
      LocalOp::Start(*stager_, {{&source, Use::kRead},
                                {&destination, Use::kWrite},
                                {options.scales ? &*options.scales : nullptr, Use::kRead}}));
  if (here != nullptr) return ConvertFp8Here(*here, options);
  v1::Call call;
  v1::ConvertFp8Request& request = *call.mutable_convert_fp8();
  if (options.format) request.set_format(ToProto(*options.format));
  if (!options.scales || options.scale != 1) request.set_scale(options.scale);
  if (options.axis) *request.mutable_scaling() = ToProto(Scaling{.axis = options.axis});
  return Conclude(CallBetween(source, destination, call, request, [&](internal::Staging& staging) {
    if (options.scales) staging.Add(*options.scales, Use::kRead, *request.mutable_scales());
  }));
}

absl::Status Client::QuantizeFp8(const Operand& source, const Operand& codes, const Operand& scales,
                                 const Scaling& scaling) const {
  FERRY_ASSIGN_OR_RETURN(const auto here, LocalOp::Start(*stager_, {{&source, Use::kRead},
                                                                    {&codes, Use::kWrite},
                                                                    {&scales, Use::kWrite}}));
  if (here != nullptr) {
    FERRY_ASSIGN_OR_RETURN(const auto steps,
                           PlanQuantize(here->view(0), here->view(1), here->view(2), scaling));
    FERRY_RETURN_IF_ERROR(here->Zero(here->view(2)));
    for (const ScaledFp8Step& step : steps) FERRY_RETURN_IF_ERROR(here->Run(step));
    return here->Finish();
  }
  v1::Call call;
  v1::QuantizeFp8Request& request = *call.mutable_quantize_fp8();
  *request.mutable_scaling() = ToProto(scaling);
  return Conclude(CallBetween(source, codes, call, request, [&](internal::Staging& staging) {
    staging.Add(scales, Use::kWrite, *request.mutable_scales());
  }));
}

absl::Status Client::DequantizeFp8(const Operand& codes, const Operand& scales,
                                   const Operand& destination, const Scaling& scaling) const {
  FERRY_ASSIGN_OR_RETURN(const auto here, LocalOp::Start(*stager_, {{&destination, Use::kWrite},
                                                                    {&codes, Use::kRead},
                                                                    {&scales, Use::kRead}}));
  if (here != nullptr) {
    FERRY_ASSIGN_OR_RETURN(const ScaledFp8Step step,
                           PlanDequantize(here->view(0), here->view(1), here->view(2), scaling));
    FERRY_RETURN_IF_ERROR(here->Run(step));
    return here->Finish();
  }
  v1::Call call;
  v1::DequantizeFp8Request& request = *call.mutable_dequantize_fp8();
  *request.mutable_scaling() = ToProto(scaling);
  return Conclude(CallBetween(codes, destination, call, request, [&](internal::Staging& staging) {
    staging.Add(scales, Use::kRead, *request.mutable_scales());
  }));
}

}  // namespace ferry
