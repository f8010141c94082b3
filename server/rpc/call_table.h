// The calls that a client makes. One line here serves both the unary RPC and the Submit stream.
#pragma once

#include "proto/clients.pb.h"
#include "server/ops/node.h"

// CALL(service, method, field): `method` is also the function in ops.h, and `field` is the member
// of Call and Result.
#define FERRY_CLIENT_CALLS(CALL)                   \
  CALL(Clients, Renew, renew)                      \
  CALL(Clients, Disconnect, disconnect)            \
  CALL(Tensors, Allocate, allocate)                \
  CALL(Tensors, Describe, describe)                \
  CALL(Tensors, Free, free)                        \
  CALL(Tensors, Read, read)                        \
  CALL(Tensors, Write, write)                      \
  CALL(Tensors, Pin, pin)                          \
  CALL(Tensors, Unpin, unpin)                      \
  CALL(Tensors, Synchronize, synchronize)          \
  CALL(Gpus, OpenGpu, open_gpu)                    \
  CALL(Gpus, CreateEvent, create_event)            \
  CALL(Gpus, WaitEvent, wait_event)                \
  CALL(Tasks, WaitTask, wait_task)                 \
  CALL(Tasks, CancelTask, cancel_task)             \
  CALL(Ops, Move, move)                            \
  CALL(Ops, MoveToDevice, move_to_device)          \
  CALL(Ops, SliceIntervals, slice_intervals)       \
  CALL(Ops, SetIntervals, set_intervals)           \
  CALL(Ops, ConvertFp8, convert_fp8)               \
  CALL(Ops, QuantizeFp8, quantize_fp8)             \
  CALL(Ops, DequantizeFp8, dequantize_fp8)         \
  CALL(Groups, JoinGroup, join_group)              \
  CALL(Groups, LeaveGroup, leave_group)            \
  CALL(Groups, AllGather, all_gather)              \
  CALL(Groups, Barrier, barrier)                   \
  CALL(Groups, AllGatherShared, all_gather_shared) \
  CALL(Groups, AllReduce, all_reduce)              \
  CALL(Groups, Reduce, reduce)                     \
  CALL(Groups, ReduceScatter, reduce_scatter)      \
  CALL(Groups, Broadcast, broadcast)               \
  CALL(Groups, Gather, gather)                     \
  CALL(Groups, Scatter, scatter)                   \
  CALL(Groups, AllToAll, all_to_all)               \
  CALL(Groups, Send, send)                         \
  CALL(Groups, Recv, recv)                         \
  CALL(Weights, ReserveShard, reserve_shard)       \
  CALL(Weights, Publish, publish)                  \
  CALL(Weights, FindVersion, find_version)         \
  CALL(Weights, Fetch, fetch)                      \
  CALL(Weights, ListVersions, list_versions)       \
  CALL(Weights, DropVersions, drop_versions)

namespace ferry::server {

// Serves one call of a stream. The result has the call's id.
void Dispatch(const Caller& caller, v1::Call& call, absl::AnyInvocable<void(v1::Result)> on_result);

}  // namespace ferry::server
