#include "server/ops/collective_op.h"
#include "server/ops/ops.h"

namespace ferry::server::ops {

absl::StatusOr<Op> AllGather(const Caller& caller, v1::AllGatherRequest& request,
                             v1::AllGatherResponse& response) {
  const auto check = [&](CollectiveCall& call) -> absl::Status {
    FERRY_ASSIGN_OR_RETURN(const Tensor input, call.TakeMain(request.input(), "the input"));
    FERRY_ASSIGN_OR_RETURN(Operand output, request.has_output()
                                               ? call.TakeParts(request.output(), "output")
                                               : call.MakeList(*response.mutable_output_list()));
    return call.SetOperands(Operand::Whole(input), std::move(output));
  };
  return MakeCollectiveOp(caller, request, Collective::Kind::kAllGather, check);
}

absl::StatusOr<Op> AllGatherShared(const Caller& caller, v1::AllGatherSharedRequest& request,
                                   v1::AllGatherSharedResponse& response) {
  const auto check = [&](CollectiveCall& call) -> absl::Status {
    FERRY_ASSIGN_OR_RETURN(const Tensor input, call.TakeMain(request.input(), "the input"));
    Tensor result = {.dtype = input.dtype, .shape = input.shape};
    result.shape.insert(result.shape.begin(), call.size());
    FERRY_RETURN_IF_ERROR(Annotate(CheckShape(result.shape), "the result"));
    if (const DeviceId device = input.device().id(); device.is_gpu()) {
      // A GPU's memory cannot be shared for reading only.
      FERRY_ASSIGN_OR_RETURN(result,
                             call.client->tensors().Allocate(device, result.dtype, result.shape));
    } else {
      FERRY_ASSIGN_OR_RETURN(result.storage,
                             call.slot.group->shared_results().Take(call.sequence, result.bytes()));
    }
    Operand output = {{result}};
    for (int rank = 0; rank < call.size(); ++rank) {
      output.blocks.emplace_back(result.data() + rank * input.bytes(), input.bytes());
    }
    result.read_only = true;  // Only this op writes the result.
    FERRY_ASSIGN_OR_RETURN(*response.mutable_output(), call.Hand(result));
    return call.SetOperands(Operand::Whole(input), std::move(output));
  };
  return MakeCollectiveOp(caller, request, Collective::Kind::kAllGatherShared, check);
}

}  // namespace ferry::server::ops
