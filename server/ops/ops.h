// The function behind each call that a client makes; the protos say what they mean. There are three
// forms, and Invoke() in invoke.h serves them alike:
//
//   StatusOr<Response> F(caller, request)        answers at once;
//   void F(caller, request, Reply<Response>)     answers later;
//   StatusOr<Op> F(caller, request, response)    checks the request and returns a task's work.
//
// In the last, `response` lives until the op has finished, and `request` may be moved from.
#pragma once

#include "proto/clients.pb.h"
#include "server/exec/op.h"
#include "server/node.h"

namespace ferry::server::ops {

// tasks.cc
absl::StatusOr<v1::RenewResponse> Renew(const Caller&, const v1::RenewRequest&);
absl::StatusOr<v1::DisconnectResponse> Disconnect(const Caller&, const v1::DisconnectRequest&);
void WaitTask(const Caller&, const v1::WaitTaskRequest&, Reply<v1::WaitTaskResponse>);
absl::StatusOr<v1::CancelTaskResponse> CancelTask(const Caller&, const v1::CancelTaskRequest&);

// allocate.cc
absl::StatusOr<Op> Allocate(const Caller&, v1::AllocateRequest&, v1::AllocateResponse&);
absl::StatusOr<v1::DescribeResponse> Describe(const Caller&, const v1::DescribeRequest&);
absl::StatusOr<v1::FreeResponse> Free(const Caller&, const v1::FreeRequest&);

// access.cc
absl::StatusOr<Op> Read(const Caller&, v1::ReadRequest&, v1::ReadResponse&);
absl::StatusOr<Op> Write(const Caller&, v1::WriteRequest&, v1::WriteResponse&);
absl::StatusOr<v1::PinResponse> Pin(const Caller&, const v1::PinRequest&);
absl::StatusOr<v1::UnpinResponse> Unpin(const Caller&, const v1::UnpinRequest&);
void AwaitArena(const Caller&, const v1::AwaitArenaRequest&, Reply<v1::AwaitArenaResponse>);
absl::StatusOr<Op> Synchronize(const Caller&, v1::SynchronizeRequest&, v1::SynchronizeResponse&);

// gpus.cc
void OpenGpu(const Caller&, const v1::OpenGpuRequest&, Reply<v1::OpenGpuResponse>);
absl::StatusOr<v1::CreateEventResponse> CreateEvent(const Caller&, const v1::CreateEventRequest&);
void WaitEvent(const Caller&, const v1::WaitEventRequest&, Reply<v1::WaitEventResponse>);

// move.cc
absl::StatusOr<Op> Move(const Caller&, v1::MoveRequest&, v1::MoveResponse&);
absl::StatusOr<Op> MoveToDevice(const Caller&, v1::MoveToDeviceRequest&, v1::MoveToDeviceResponse&);

// intervals.cc
absl::StatusOr<Op> SliceIntervals(const Caller&, v1::SliceIntervalsRequest&,
                                  v1::SliceIntervalsResponse&);
absl::StatusOr<Op> SetIntervals(const Caller&, v1::SetIntervalsRequest&, v1::SetIntervalsResponse&);

// fp8.cc
absl::StatusOr<Op> ConvertFp8(const Caller&, v1::ConvertFp8Request&, v1::ConvertFp8Response&);
absl::StatusOr<Op> QuantizeFp8(const Caller&, v1::QuantizeFp8Request&, v1::QuantizeFp8Response&);
absl::StatusOr<Op> DequantizeFp8(const Caller&, v1::DequantizeFp8Request&,
                                 v1::DequantizeFp8Response&);

// groups.cc
void JoinGroup(const Caller&, const v1::JoinGroupRequest&, Reply<v1::JoinGroupResponse>);
void RecoverGroup(const Caller&, const v1::RecoverGroupRequest&, Reply<v1::RecoverGroupResponse>);
void ShrinkGroup(const Caller&, const v1::ShrinkGroupRequest&, Reply<v1::ShrinkGroupResponse>);
absl::StatusOr<v1::LeaveGroupResponse> LeaveGroup(const Caller&, const v1::LeaveGroupRequest&);
absl::StatusOr<Op> Barrier(const Caller&, v1::BarrierRequest&, v1::BarrierResponse&);

// all_gather.cc
absl::StatusOr<Op> AllGather(const Caller&, v1::AllGatherRequest&, v1::AllGatherResponse&);
absl::StatusOr<Op> AllGatherShared(const Caller&, v1::AllGatherSharedRequest&,
                                   v1::AllGatherSharedResponse&);

// reduce.cc
absl::StatusOr<Op> AllReduce(const Caller&, v1::AllReduceRequest&, v1::AllReduceResponse&);
absl::StatusOr<Op> Reduce(const Caller&, v1::ReduceRequest&, v1::ReduceResponse&);
absl::StatusOr<Op> ReduceScatter(const Caller&, v1::ReduceScatterRequest&,
                                 v1::ReduceScatterResponse&);

// broadcast.cc
absl::StatusOr<Op> Broadcast(const Caller&, v1::BroadcastRequest&, v1::BroadcastResponse&);

// exchange.cc
absl::StatusOr<Op> Gather(const Caller&, v1::GatherRequest&, v1::GatherResponse&);
absl::StatusOr<Op> Scatter(const Caller&, v1::ScatterRequest&, v1::ScatterResponse&);
absl::StatusOr<Op> AllToAll(const Caller&, v1::AllToAllRequest&, v1::AllToAllResponse&);

// send_recv.cc
absl::StatusOr<Op> Send(const Caller&, v1::SendRequest&, v1::SendResponse&);
absl::StatusOr<Op> Recv(const Caller&, v1::RecvRequest&, v1::RecvResponse&);

// publish.cc
absl::StatusOr<Op> ReserveShard(const Caller&, v1::ReserveShardRequest&, v1::ReserveShardResponse&);
absl::StatusOr<Op> Publish(const Caller&, v1::PublishRequest&, v1::PublishResponse&);

// fetch.cc
absl::StatusOr<Op> FindVersion(const Caller&, v1::FindVersionRequest&, v1::FindVersionResponse&);
absl::StatusOr<Op> Fetch(const Caller&, v1::FetchRequest&, v1::FetchResponse&);
void ListVersions(const Caller&, const v1::ListVersionsRequest&, Reply<v1::ListVersionsResponse>);
void DropVersions(const Caller&, const v1::DropVersionsRequest&, Reply<v1::DropVersionsResponse>);

// marks.cc
absl::StatusOr<Op> TagVersion(const Caller&, v1::TagVersionRequest&, v1::TagVersionResponse&);
absl::StatusOr<Op> UntagVersion(const Caller&, v1::UntagVersionRequest&, v1::UntagVersionResponse&);
absl::StatusOr<Op> RollBack(const Caller&, v1::RollBackRequest&, v1::RollBackResponse&);
absl::StatusOr<Op> WaitForDisk(const Caller&, v1::WaitForDiskRequest&, v1::WaitForDiskResponse&);

// readers.cc
absl::StatusOr<Op> ReportApplied(const Caller&, v1::ReportAppliedRequest&,
                                 v1::ReportAppliedResponse&);
absl::StatusOr<Op> WaitForReaders(const Caller&, v1::WaitForReadersRequest&,
                                  v1::WaitForReadersResponse&);
void ListReaders(const Caller&, const v1::ListReadersRequest&, Reply<v1::ListReadersResponse>);

}  // namespace ferry::server::ops
