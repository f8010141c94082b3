// libflagcx.so, with the ABI of 0.13 on NVIDIA GPUs. Its codes for types, reductions and most
// results are NCCL's. Starting a communicator blocks, and cannot be aborted.
#include "tests/gpu_sim/fabric.h"

namespace gpu_sim {
namespace {

constexpr size_t kIdBytes = 256;

// Like the real one, it is not freed by an abort.
struct Comm {
  std::shared_ptr<Rank> rank;
};

struct Stream {
  CUstream base;
};

thread_local int depth = 0;
thread_local std::vector<Call> calls;
thread_local CUstream calls_stream = nullptr;

int Add(const Call& call, Comm* comm, Stream* stream) {
  if (comm->rank->aborted()) Die("a communicator is used after flagcxCommAbort");
  if (const ncclResult_t result = call.Check(comm->rank->rank_count())) return result;
  if (depth == 0) return comm->rank->Launch({call}, stream->base);
  calls.push_back(call);
  calls_stream = stream->base;
  return ncclSuccess;
}

}  // namespace

extern "C" {

int flagcxDeviceHandleInit(void**) { Die("the table of device functions is not simulated"); }

int flagcxGetUniqueId(char* id) {
  MakeUniqueId(id, kIdBytes);
  return ncclSuccess;
}

int flagcxCommInitRank(void** comm, int rank_count, const char* id, int rank) {
  auto* made =
      gpu_sim::KeepForEver(new Comm{std::make_shared<Rank>(id + kIdBytes - 32, rank, rank_count)});
  *comm = made;  // Even if it fails, half made.
  return made->rank->Connect();
}

int flagcxCommGetAsyncError(void* comm, int* error) {
  *error = static_cast<Comm*>(comm)->rank->state;
  return ncclSuccess;
}

int flagcxCommAbort(void* comm) {
  static_cast<Comm*>(comm)->rank->Abort();
  return ncclSuccess;
}

int flagcxCommDestroy(void* comm) {
  if (static_cast<Comm*>(comm)->rank->aborted()) Die("an aborted communicator is freed again");
  delete static_cast<Comm*>(comm);
  return ncclSuccess;
}

int flagcxGroupStart(void* comm) {
  ++depth;
  return comm == nullptr ? ncclInvalidArgument : ncclSuccess;
}

int flagcxGroupEnd(void* comm) {
  if (--depth > 0 || calls.empty()) return ncclSuccess;
  return static_cast<Comm*>(comm)->rank->Launch(std::exchange(calls, {}), calls_stream);
}

#define ON_STREAM static_cast<Comm*>(comm), static_cast<Stream*>(stream)

int flagcxAllGather(const void* in, void* out, size_t count, ncclDataType_t type, void* comm,
                    void* stream) {
  return Add({Call::kAllGather, in, out, count, type}, ON_STREAM);
}

int flagcxAllReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                    void* comm, void* stream) {
  return Add({Call::kAllReduce, in, out, count, type, op}, ON_STREAM);
}

int flagcxBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                    void* comm, void* stream) {
  return Add({Call::kBroadcast, in, out, count, type, ncclSum, root}, ON_STREAM);
}

int flagcxReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                 int root, void* comm, void* stream) {
  return Add({Call::kReduce, in, out, count, type, op, root}, ON_STREAM);
}

int flagcxReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, void* comm, void* stream) {
  return Add({Call::kReduceScatter, in, out, count, type, op}, ON_STREAM);
}

int flagcxSend(const void* in, size_t count, ncclDataType_t type, int peer, void* comm,
               void* stream) {
  return Add({Call::kSend, in, nullptr, count, type, ncclSum, peer}, ON_STREAM);
}

int flagcxRecv(void* out, size_t count, ncclDataType_t type, int peer, void* comm, void* stream) {
  return Add({Call::kRecv, nullptr, out, count, type, ncclSum, peer}, ON_STREAM);
}

}  // extern "C"
}  // namespace gpu_sim
