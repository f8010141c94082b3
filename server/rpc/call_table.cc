#include "server/rpc/call_table.h"

#include <algorithm>
#include <array>

#include "core/wire.h"
#include "server/ops/invoke.h"
#include "server/ops/ops.h"

namespace ferry::server {
namespace {

using OnResult = absl::AnyInvocable<void(v1::Result)>;

template <typename Response>
Reply<Response> ReplyInto(Response* (v1::Result::*field)(), uint64_t id, OnResult on_result) {
  return [field, id, on_result = std::move(on_result)](absl::StatusOr<Response> response) mutable {
    v1::Result result;
    result.set_id(id);
    if (response.ok()) {
      *(result.*field)() = *std::move(response);
    } else {
      *result.mutable_error() = ToProto(response.status());
    }
    on_result(std::move(result));
  };
}

// A draining daemon refuses only these calls, so that accepted work can end and be read.
// Collectives decide for themselves, since other ranks may be waiting in them.
bool IsNewWork(v1::Call::RequestCase request) {
  using enum v1::Call::RequestCase;
  constexpr std::array kNewWork = {kMove,         kMoveToDevice, kSliceIntervals, kSetIntervals,
                                   kConvertFp8,   kQuantizeFp8,  kDequantizeFp8,  kJoinGroup,
                                   kRecoverGroup, kShrinkGroup,  kSend,           kReserveShard,
                                   kFindVersion,  kFetch};
  return std::ranges::count(kNewWork, request) > 0;
}

}  // namespace

void Dispatch(const Caller& caller, v1::Call& call, OnResult on_result) {
  if (caller.node.is_draining && IsNewWork(call.request_case())) {
    return ReplyInto(&v1::Result::mutable_error, call.id(), std::move(on_result))(DrainingError());
  }
  switch (call.request_case()) {
// `method` is the RPC, and the function in ops.h. `field` is the member of Call and of Result.
#define FERRY_CALL(method, field)                               \
  case v1::Call::k##method:                                     \
    return Invoke(ops::method, caller, *call.mutable_##field(), \
                  ReplyInto(&v1::Result::mutable_##field, call.id(), std::move(on_result)))
    FERRY_CALL(Renew, renew);
    FERRY_CALL(Disconnect, disconnect);
    FERRY_CALL(Allocate, allocate);
    FERRY_CALL(Describe, describe);
    FERRY_CALL(Free, free);
    FERRY_CALL(Read, read);
    FERRY_CALL(Write, write);
    FERRY_CALL(Pin, pin);
    FERRY_CALL(Unpin, unpin);
    FERRY_CALL(AwaitArena, await_arena);
    FERRY_CALL(Synchronize, synchronize);
    FERRY_CALL(OpenGpu, open_gpu);
    FERRY_CALL(CreateEvent, create_event);
    FERRY_CALL(WaitEvent, wait_event);
    FERRY_CALL(WaitTask, wait_task);
    FERRY_CALL(CancelTask, cancel_task);
    FERRY_CALL(Move, move);
    FERRY_CALL(MoveToDevice, move_to_device);
    FERRY_CALL(SliceIntervals, slice_intervals);
    FERRY_CALL(SetIntervals, set_intervals);
    FERRY_CALL(ConvertFp8, convert_fp8);
    FERRY_CALL(QuantizeFp8, quantize_fp8);
    FERRY_CALL(DequantizeFp8, dequantize_fp8);
    FERRY_CALL(JoinGroup, join_group);
    FERRY_CALL(LeaveGroup, leave_group);
    FERRY_CALL(RecoverGroup, recover_group);
    FERRY_CALL(ShrinkGroup, shrink_group);
    FERRY_CALL(AllGather, all_gather);
    FERRY_CALL(Barrier, barrier);
    FERRY_CALL(AllGatherShared, all_gather_shared);
    FERRY_CALL(AllReduce, all_reduce);
    FERRY_CALL(Reduce, reduce);
    FERRY_CALL(ReduceScatter, reduce_scatter);
    FERRY_CALL(Broadcast, broadcast);
    FERRY_CALL(Gather, gather);
    FERRY_CALL(Scatter, scatter);
    FERRY_CALL(AllToAll, all_to_all);
    FERRY_CALL(Send, send);
    FERRY_CALL(Recv, recv);
    FERRY_CALL(ReserveShard, reserve_shard);
    FERRY_CALL(Publish, publish);
    FERRY_CALL(FindVersion, find_version);
    FERRY_CALL(Fetch, fetch);
    FERRY_CALL(ListVersions, list_versions);
    FERRY_CALL(DropVersions, drop_versions);
    FERRY_CALL(TagVersion, tag_version);
    FERRY_CALL(RollBack, roll_back);
    FERRY_CALL(WaitForDisk, wait_for_disk);
    FERRY_CALL(UntagVersion, untag_version);
    FERRY_CALL(ReportApplied, report_applied);
    FERRY_CALL(ListReaders, list_readers);
    FERRY_CALL(WaitForReaders, wait_for_readers);
#undef FERRY_CALL
    case v1::Call::REQUEST_NOT_SET:
      return ReplyInto(&v1::Result::mutable_error, call.id(),
                       std::move(on_result))(absl::UnimplementedError(
          "the call has no request that this daemon knows; upgrade ferryd"));
  }
}

}  // namespace ferry::server
