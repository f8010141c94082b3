// The collectives in which each part has one source and one destination.
#include "server/ops/collective_op.h"
#include "server/ops/ops.h"

namespace ferry::server::ops {
namespace {

Operand NothingForAnyone(const CollectiveCall& call) {
  return {.blocks = std::vector<Block>(call.size())};
}

Operand OnlyTheRoots(const CollectiveCall& call, const Tensor& tensor) {
  Operand operand = NothingForAnyone(call);
  operand.tensors = {tensor};
  operand.blocks[call.collective.root] = BlockOf(tensor);
  return operand;
}

}  // namespace

absl::StatusOr<Op> Gather(const Caller& caller, v1::GatherRequest& request,
                          v1::GatherResponse& response) {
  const auto check = [&](CollectiveCall& call) -> absl::Status {
    FERRY_RETURN_IF_ERROR(call.TakeRoot(request.root()));
    FERRY_ASSIGN_OR_RETURN(const Tensor input, call.TakeMain(request.input(), "the input"));
    Operand output = NothingForAnyone(call);
    if (call.is_root()) {
      FERRY_ASSIGN_OR_RETURN(output, request.has_output()
                                         ? call.TakeParts(request.output(), "output")
                                         : call.MakeList(*response.mutable_output_list()));
    }
    return call.SetOperands(OnlyTheRoots(call, input), std::move(output));
  };
  return MakeCollectiveOp(caller, request, Collective::Kind::kGather, check);
}

absl::StatusOr<Op> Scatter(const Caller& caller, v1::ScatterRequest& request,
                           v1::ScatterResponse&) {
  const auto check = [&](CollectiveCall& call) -> absl::Status {
    FERRY_RETURN_IF_ERROR(call.TakeRoot(request.root()));
    FERRY_ASSIGN_OR_RETURN(const Tensor output, call.TakeMain(request.output(), "the output"));
    Operand input = NothingForAnyone(call);
    if (call.is_root()) {
      FERRY_ASSIGN_OR_RETURN(input, call.TakeParts(request.input(), "input"));
    }
    return call.SetOperands(std::move(input), OnlyTheRoots(call, output));
  };
  return MakeCollectiveOp(caller, request, Collective::Kind::kScatter, check);
}

absl::StatusOr<Op> AllToAll(const Caller& caller, v1::AllToAllRequest& request,
                            v1::AllToAllResponse&) {
  const auto check = [&](CollectiveCall& call) -> absl::Status {
    FERRY_ASSIGN_OR_RETURN(Operand input, call.ResolveParts(request.input(), "input"));
    FERRY_ASSIGN_OR_RETURN(Operand output, call.ResolveParts(request.output(), "output"));
    Collective& collective = call.collective;
    collective.dtype = input.tensors[0].dtype;
    if (output.tensors[0].dtype != collective.dtype) {
      return InvalidArgument("the input is %s and the output %s; give both one dtype",
                             NameOf(collective.dtype), NameOf(output.tensors[0].dtype));
    }
    collective.send_counts = input.Counts();
    collective.receive_counts = output.Counts();
    return call.SetOperands(std::move(input), std::move(output));
  };
  return MakeCollectiveOp(caller, request, Collective::Kind::kAllToAll, check);
}

}  // namespace ferry::server::ops
