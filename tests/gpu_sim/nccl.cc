// libnccl.so.2, compiled against NVIDIA's header. Only non-blocking communicators are simulated.
#include <cstring>
#include <map>
#include <thread>

#include "tests/gpu_sim/fabric.h"

// It outlives ncclCommAbort, so that a later use can be caught.
struct ncclComm {
  std::shared_ptr<gpu_sim::Rank> rank;
  gpu_sim::Gpu* gpu = rank->gpu();
  std::atomic<bool> released = false;
};

namespace gpu_sim {
namespace {

struct OpenGroup {
  int depth = 0;
  ncclComm_t comm = nullptr;
  CUstream stream = nullptr;
  std::vector<Call> calls;
};
thread_local OpenGroup group;

// Around each call on a communicator.
class Entry {
 public:
  explicit Entry(ncclComm_t comm) : gpu_(comm->gpu) {
    if (comm->released) Die("a communicator is used after ncclCommAbort");
    const std::lock_guard lock(mutex_);
    if (std::exchange(busy_[gpu_], true)) Die("two threads call NCCL at once for one GPU");
  }
  ~Entry() {
    const std::lock_guard lock(mutex_);
    busy_[gpu_] = false;
  }

 private:
  static inline std::mutex& mutex_ = *new std::mutex();
  static inline auto& busy_ = *new std::map<const Gpu*, bool>();
  const Gpu* gpu_;
};

ncclResult_t Add(const Call& call, ncclComm_t comm, CUstream stream) {
  {
    const Entry entry(comm);
    if (comm->rank->state == ncclInProgress) Die("a call is made while another is in progress");
    if (comm->rank->state != ncclSuccess) return comm->rank->state;
    if (Driver().current_gpu() != comm->gpu) return ncclInvalidUsage;
    if (const ncclResult_t result = call.Check(comm->rank->rank_count())) return result;
  }
  if (group.comm != nullptr && (group.comm != comm || group.stream != stream)) {
    Die("a group over several communicators or streams is not simulated");
  }
  ncclGroupStart();
  group.comm = comm;
  group.stream = stream;
  group.calls.push_back(call);
  return ncclGroupEnd();
}

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  const char* other = std::getenv("GPU_SIM_NCCL_VERSION");
  *version = other == nullptr ? NCCL_VERSION_CODE : std::atoi(other);
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError    ? "simulated remote error"
         : result == ncclSystemError  ? "simulated system error"
         : result == ncclInvalidUsage ? "simulated invalid usage"
                                      : "simulated error";
}

const char* ncclGetLastError(ncclComm_t) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  MakeUniqueId(id->internal, sizeof(id->internal));
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int rank_count, ncclUniqueId id, int rank,
                                    ncclConfig_t* given) {
  // A caller with an older header gives only the first fields.
  const ncclConfig_t defaults = NCCL_CONFIG_INITIALIZER;
  ncclConfig_t config = defaults;
  std::memcpy(&config, given, std::min(given->size, sizeof(config)));
  if (config.magic != defaults.magic || config.version < NCCL_VERSION(2, 14, 0) ||
      config.cgaClusterSize != defaults.cgaClusterSize || rank < 0 || rank >= rank_count) {
    return ncclInvalidArgument;
  }
  if (config.blocking != 0) Die("a blocking communicator could not be aborted safely");
  *comm = KeepForEver(new ncclComm{
      std::make_shared<Rank>(id.internal + sizeof(id.internal) - 32, rank, rank_count)});
  const Entry entry(*comm);
  (*comm)->rank->state = ncclInProgress;
  std::thread([made = (*comm)->rank] { made->state = made->Connect(); }).detach();
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  const Entry entry(comm);
  *error = comm->rank->state;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const Entry entry(comm);
  comm->released = true;
  std::exchange(comm->rank, nullptr)->Abort();
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

// The kernel reaches its stream only after this has returned, as when NCCL first connects to a
// peer.
ncclResult_t ncclGroupEnd() {
  if (group.depth == 0) return ncclInvalidUsage;
  if (--group.depth > 0 || group.comm == nullptr) return ncclSuccess;
  OpenGroup ended = std::exchange(group, {});
  const Entry entry(ended.comm);
  ended.comm->rank->state = ncclInProgress;
  std::thread([rank = ended.comm->rank, ended] {
    std::this_thread::sleep_for(std::chrono::microseconds(300));
    Driver().set_current(rank->gpu());
    ncclResult_t expected = ncclInProgress;
    rank->state.compare_exchange_strong(
        expected, rank->aborted() ? ncclInternalError : rank->Launch(ended.calls, ended.stream));
  }).detach();
  return ncclInProgress;
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return Add({Call::kAllGather, in, out, count, type}, comm, stream);
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return Add({Call::kAllReduce, in, out, count, type, op}, comm, stream);
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return Add({Call::kBroadcast, in, out, count, type, ncclSum, root}, comm, stream);
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return Add({Call::kReduce, in, out, count, type, op, root}, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return Add({Call::kReduceScatter, in, out, count, type, op}, comm, stream);
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return Add({Call::kSend, in, nullptr, count, type, ncclSum, peer}, comm, stream);
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return Add({Call::kRecv, nullptr, out, count, type, ncclSum, peer}, comm, stream);
}

}  // extern "C"
}  // namespace gpu_sim
