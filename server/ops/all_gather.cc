#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "server/ops/collective_op.h"
#include "server/ops/operands.h"
#include "server/ops/ops.h"

namespace ferry::server::ops {
namespace {

absl::StatusOr<Tensor> ResolveOnHost(Client& client, const v1::TensorRef& ref,
                                     const std::string& role) {
  FERRY_ASSIGN_OR_RETURN(Tensor tensor, Resolve(client, ref, role));
  if (tensor.device().id() == DeviceId()) return tensor;
  return InvalidArgument("%s is on %s; move it to cpu", role, tensor.device().id().ToString());
}

absl::Status UseTensor(Client& client, const v1::TensorRef& ref, int size, CollectiveCall& call) {
  const Tensor& input = call.reads[0];
  FERRY_ASSIGN_OR_RETURN(const Tensor output, ResolveOnHost(client, ref, "the output"));
  if (output.dtype != input.dtype || output.numel() % size != 0 ||
      output.numel() / size != input.numel()) {
    return InvalidArgument(
        "the output is %s; it must have the dtype of the input %s, and %d times its elements",
        output.ToString(), input.ToString(), size);
  }
  for (int rank = 0; rank < size; ++rank) {
    call.buffers.outputs.push_back(output.data() + rank * input.bytes());
  }
  call.writes.push_back(output);
  return absl::OkStatus();
}

absl::Status UseList(Client& client, const v1::AllGatherRequest& request, int size,
                     CollectiveCall& call) {
  const Tensor& input = call.reads[0];
  if (request.output_list_size() != size) {
    return InvalidArgument(
        "the output list has %d tensors; give none, or one for each of the %d ranks",
        request.output_list_size(), size);
  }
  for (int rank = 0; rank < size; ++rank) {
    const std::string role = absl::StrCat("output ", rank);
    FERRY_ASSIGN_OR_RETURN(const Tensor output,
                           ResolveOnHost(client, request.output_list(rank), role));
    if (output.dtype != input.dtype || output.shape != input.shape) {
      return InvalidArgument("%s is %s; it must be %s, like the input", role, output.ToString(),
                             input.ToString());
    }
    call.buffers.outputs.push_back(output.data());
    call.writes.push_back(output);
  }
  return absl::OkStatus();
}

absl::Status MakeList(const std::shared_ptr<Client>& client, int size, CollectiveCall& call,
                      v1::AllGatherResponse& response) {
  const auto made = std::make_shared<std::map<uint64_t, std::shared_ptr<Storage>>>();
  call.undo = [client, made] {
    for (const auto& [id, storage] : *made) Abandon(*client, id, *storage);
  };
  const Tensor& input = call.reads[0];
  for (int rank = 0; rank < size; ++rank) {
    FERRY_ASSIGN_OR_RETURN(const Tensor output,
                           client->tensors().Allocate({}, input.dtype, input.shape));
    FERRY_ASSIGN_OR_RETURN(const v1::TensorInfo info, Register(*client, output));
    made->emplace(info.id(), output.storage);
    *response.add_output_list() = info;
    call.buffers.outputs.push_back(output.data());
    call.writes.push_back(output);
  }
  return absl::OkStatus();
}

// The one overlap that is safe is an input that already lies where it would be copied.
absl::Status CheckOverlap(const RankBuffers& buffers, int own_rank, int64_t block_size) {
  constexpr int kInput = -1;
  std::vector<std::pair<uintptr_t, int>> blocks;
  if (buffers.input != buffers.outputs[own_rank]) {
    blocks.emplace_back(reinterpret_cast<uintptr_t>(buffers.input), kInput);
  }
  for (int rank = 0; rank < std::ssize(buffers.outputs); ++rank) {
    blocks.emplace_back(reinterpret_cast<uintptr_t>(buffers.outputs[rank]), rank);
  }
  std::ranges::sort(blocks);
  const auto clash = std::ranges::adjacent_find(
      blocks, [&](const auto& a, const auto& b) { return a.first + block_size > b.first; });
  if (clash == blocks.end()) return absl::OkStatus();
  const auto name = [](int rank) {
    return rank == kInput ? "the input" : absl::StrCat("rank ", rank, "'s output");
  };
  return InvalidArgument("%s overlaps %s; only this rank's own output may be its input",
                         name(clash[0].second), name(clash[1].second));
}

absl::StatusOr<CollectiveCall> Check(const Caller& caller, const Seat& seat,
                                     const v1::AllGatherRequest& request,
                                     v1::AllGatherResponse& response) {
  FERRY_ASSIGN_OR_RETURN(const Tensor input,
                         ResolveOnHost(*caller.client, request.input(), "the input"));
  CollectiveCall call = {.collective = {Collective::Kind::kAllGather, input.dtype, input.shape},
                         .buffers = {.input = input.data()},
                         .reads = {input}};
  const int size = seat.group->placement().size;
  if (request.has_output_tensor() && !request.output_list().empty()) {
    return InvalidArgument("the output is given twice; give a list or a tensor");
  }
  if (request.has_output_tensor()) {
    FERRY_RETURN_IF_ERROR(UseTensor(*caller.client, request.output_tensor(), size, call));
  } else if (!request.output_list().empty()) {
    FERRY_RETURN_IF_ERROR(UseList(*caller.client, request, size, call));
  } else if (absl::Status made = MakeList(caller.client, size, call, response); !made.ok()) {
    call.undo();
    return made;
  }
  FERRY_RETURN_IF_ERROR(CheckOverlap(call.buffers, seat.rank(), input.bytes()));
  return call;
}

}  // namespace

absl::StatusOr<Op> AllGather(const Caller& caller, v1::AllGatherRequest& request,
                             v1::AllGatherResponse& response) {
  return MakeCollectiveOp(caller, request.task(), request.collective(), "all_gather",
                          [&](const Seat& seat) { return Check(caller, seat, request, response); });
}

}  // namespace ferry::server::ops
