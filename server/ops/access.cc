// How clients reach a tensor's bytes: by copy from afar, or by mapping on the node.
#include "core/limits.h"
#include "core/text.h"
#include "server/ops/operands.h"
#include "server/ops/ops.h"

namespace ferry::server::ops {
namespace {

// A range of a tensor's bytes, and room for it to wait in the daemon.
struct Transfer {
  Tensor range;
  std::shared_ptr<Budget> budget;  // Outlives the charge.
  Budget::Charge charge;
};

absl::StatusOr<Transfer> AdmitTransfer(Client& client, const Tensor& tensor, int64_t offset,
                                       int64_t size) {
  if (offset < 0 || size < 0 || size > tensor.bytes() - offset) {
    return InvalidArgument("%d bytes at offset %d do not fit in the %d of %s", size, offset,
                           tensor.bytes(), tensor.ToString());
  }
  if (size > kMaxTransferBytes) {
    return InvalidArgument("%d bytes are past the limit of %s a call; split them over several",
                           size, FormatSize(kMaxTransferBytes));
  }
  FERRY_ASSIGN_OR_RETURN(Budget::Charge charge, client.transfer_budget()->Reserve(size));
  return Transfer{{.shape = {size},
                   .storage = tensor.storage,
                   .offset_bytes = tensor.offset_bytes + offset,
                   .read_only = tensor.read_only},
                  client.transfer_budget(),
                  std::move(charge)};
}

}  // namespace

absl::StatusOr<Op> Read(const Caller& caller, v1::ReadRequest& request,
                        v1::ReadResponse& response) {
  if (!IsSync(request.task())) return InvalidArgument("Read returns data, so sync_op must be true");
  FERRY_ASSIGN_OR_RETURN(const Tensor tensor,
                         Resolve(*caller.client, request.tensor(), "the tensor"));
  const int64_t rest =
      tensor.bytes() - std::clamp<int64_t>(request.offset_bytes(), 0, tensor.bytes());
  FERRY_ASSIGN_OR_RETURN(Transfer transfer,
                         AdmitTransfer(*caller.client, tensor, request.offset_bytes(),
                                       request.has_size_bytes() ? request.size_bytes() : rest));
  const Tensor range = transfer.range;
  return Op{.stream = StreamId::kNone,
            .reads = {range},
            .held = {std::make_shared<Transfer>(std::move(transfer))},
            .start = [&device = range.device(), from = range.view(), &response](
                         const Launcher& launch, Done done) {
              response.mutable_data()->resize(from.bytes());
              auto* to = reinterpret_cast<std::byte*>(response.mutable_data()->data());
              launch(device, CopyKernel{{{from.data, {to}, from.bytes()}}}, std::move(done));
            }};
}

absl::StatusOr<Op> Write(const Caller& caller, v1::WriteRequest& request, v1::WriteResponse&) {
  FERRY_ASSIGN_OR_RETURN(const Tensor tensor,
                         Resolve(*caller.client, request.tensor(), "the tensor"));
  FERRY_ASSIGN_OR_RETURN(
      Transfer transfer,
      AdmitTransfer(*caller.client, tensor, request.offset_bytes(), request.data().size()));
  const Tensor range = transfer.range;
  const auto data = std::make_shared<std::string>(std::move(*request.mutable_data()));
  const CopyKernel kernel = {
      {{reinterpret_cast<const std::byte*>(data->data()), {range.data()}, range.bytes()}}};
  return Op{.stream = StreamId::kNone,
            .writes = {range},
            .held = {std::make_shared<Transfer>(std::move(transfer)), data},
            .start = RunKernel(range.device(), kernel)};
}

absl::StatusOr<v1::PinResponse> Pin(const Caller& caller, const v1::PinRequest& request) {
  TensorTable& tensors = caller.client->tensors();
  FERRY_ASSIGN_OR_RETURN(const Tensor tensor, tensors.Find(request.tensor_id()));
  FERRY_ASSIGN_OR_RETURN(const uint64_t pin_id, tensors.Pin(tensor.storage));
  v1::PinResponse response;
  response.set_pin_id(pin_id);
  if (const Storage& storage = *tensor.storage; storage.arena != nullptr) {
    response.set_device(storage.device->id().ToString());
    response.set_arena_id(storage.arena_id);
    response.set_arena_size_bytes(storage.arena_size);
    response.set_offset_bytes(storage.data - storage.arena->base());
    response.set_size_bytes(storage.size);
    response.set_read_only(storage.protection != Protection::kWritable && tensor.read_only);
    response.set_sealable(storage.protection == Protection::kSealable);
  }
  for (const uint64_t id : tensors.TakeDroppedArenas()) response.add_dropped_arena_ids(id);
  return response;
}

absl::StatusOr<v1::UnpinResponse> Unpin(const Caller& caller, const v1::UnpinRequest& request) {
  FERRY_RETURN_IF_ERROR(caller.client->tensors().Unpin(request.pin_id()));
  return v1::UnpinResponse();
}

void AwaitArena(const Caller& caller, const v1::AwaitArenaRequest& request,
                Reply<v1::AwaitArenaResponse> reply) {
  // On another thread, since an arena may be destroyed under any lock.
  caller.client->tensors().AwaitArena(
      request.pin_id(),
      [&blocking = caller.node.blocking, reply = std::move(reply)](absl::Status outcome) mutable {
        blocking.Run([reply = std::move(reply), outcome = std::move(outcome)]() mutable {
          outcome.ok() ? reply(v1::AwaitArenaResponse()) : reply(outcome);
        });
      });
}

absl::StatusOr<Op> Synchronize(const Caller& caller, v1::SynchronizeRequest& request,
                               v1::SynchronizeResponse&) {
  FERRY_ASSIGN_OR_RETURN(Tensor tensor, Resolve(*caller.client, request.tensor(), "the tensor"));
  Op op = {.stream = StreamId::kNone, .start = DoNothing};
  (request.for_writing() ? op.writes : op.reads).push_back(std::move(tensor));
  return op;
}

}  // namespace ferry::server::ops
