#include "server/ops/collective_op.h"
#include "server/ops/ops.h"

namespace ferry::server::ops {
namespace {

template <typename Request>
absl::Status ReduceInPlace(const Request& request, bool gets_result, CollectiveCall& call) {
  FERRY_ASSIGN_OR_RETURN(const Tensor tensor, call.TakeMain(request.tensor(), "the tensor"));
  FERRY_RETURN_IF_ERROR(call.TakeReduction(request.reduction()));
  return call.SetOperands(Operand::Whole(tensor), gets_result ? Operand::Whole(tensor) : Operand());
}

absl::Status FollowStaging(const v1::TensorRef& ref, CollectiveCall& call) {
  FERRY_ASSIGN_OR_RETURN(const Tensor count, call.Take(ref, "staged_bytes"));
  if (count.dtype != DType::kInt64 || count.numel() != 1 || count.device().id().is_gpu()) {
    return InvalidArgument("staged_bytes is %s on %s; give one int64 on the host", count.ToString(),
                           count.device().id().ToString());
  }
  call.buffers.staged_bytes = reinterpret_cast<int64_t*>(count.data());
  call.reads.push_back(count);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Op> AllReduce(const Caller& caller, v1::AllReduceRequest& request,
                             v1::AllReduceResponse&) {
  const auto check = [&](CollectiveCall& call) {
    FERRY_RETURN_IF_ERROR(ReduceInPlace(request, /*gets_result=*/true, call));
    return request.has_staged_bytes() ? FollowStaging(request.staged_bytes(), call)
                                      : absl::OkStatus();
  };
  return MakeCollectiveOp(caller, request, Collective::Kind::kAllReduce, check);
}

absl::StatusOr<Op> Reduce(const Caller& caller, v1::ReduceRequest& request, v1::ReduceResponse&) {
  const auto check = [&](CollectiveCall& call) {
    FERRY_RETURN_IF_ERROR(call.TakeRoot(request.root()));
    return ReduceInPlace(request, call.is_root(), call);
  };
  return MakeCollectiveOp(caller, request, Collective::Kind::kReduce, check);
}

absl::StatusOr<Op> ReduceScatter(const Caller& caller, v1::ReduceScatterRequest& request,
                                 v1::ReduceScatterResponse&) {
  const auto check = [&](CollectiveCall& call) -> absl::Status {
    FERRY_ASSIGN_OR_RETURN(const Tensor output, call.TakeMain(request.output(), "the output"));
    FERRY_RETURN_IF_ERROR(call.TakeReduction(request.reduction()));
    FERRY_ASSIGN_OR_RETURN(Operand input, call.TakeParts(request.input(), "input"));
    return call.SetOperands(std::move(input), Operand::Whole(output));
  };
  return MakeCollectiveOp(caller, request, Collective::Kind::kReduceScatter, check);
}

}  // namespace ferry::server::ops
