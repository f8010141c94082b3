// The ranks behind the simulated NCCL and FlagCX, which meet over Unix sockets.
#pragma once

#include <nccl.h>

#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "tests/gpu_sim/hooks.h"

namespace gpu_sim {

const Hooks& Driver();

// Ends the process. For what the real libraries answer with undefined behaviour.
[[noreturn]] void Die(const std::string& why);

void MakeUniqueId(char* id, size_t size);

struct Call {
  enum Kind { kAllGather, kAllReduce, kBroadcast, kReduce, kReduceScatter, kSend, kRecv };

  ncclResult_t Check(int rank_count) const;

  Kind kind;
  const void* in;
  void* out;
  size_t count;
  ncclDataType_t type;
  ncclRedOp_t op = ncclSum;
  int peer = 0;  // Or the root.
};

size_t SizeOf(ncclDataType_t type);

// total[i] = total[i] op part[i], rounded to the type each time, as NCCL does. NaN loses a min or a
// max. An average is a sum of parts that were multiplied by 1 / `rank_count`, itself rounded.
void Combine(const Call& call, std::byte* total, const std::byte* part);
void Premultiply(const Call& call, std::byte* part, int rank_count);

class Rank : public std::enable_shared_from_this<Rank> {
 public:
  // On the thread's current GPU.
  Rank(const char* id, int rank, int rank_count);
  ~Rank();

  Gpu* gpu() const { return gpu_; }
  int rank_count() const { return static_cast<int>(links_.size()); }

  // Blocks until all ranks have come, or until Abort().
  ncclResult_t Connect();

  // One kernel for all the calls. The kernels on a GPU run one at a time, in the order launched.
  // One hangs until Abort() if its peers make other calls, or die.
  ncclResult_t Launch(std::vector<Call> calls, CUstream stream);

  // Returns when its kernels have ended.
  void Abort();
  bool aborted() const { return aborted_; }

  std::atomic<ncclResult_t> state = ncclSuccess;

 private:
  // By peer.
  using Streams = std::vector<std::vector<std::byte>>;

  bool Pause() const;  // False once aborted.
  bool Exchange(const Streams& out, Streams& in);
  CUresult Run(const std::vector<Call>& calls);

  const std::string id_;
  const int rank_;
  Gpu* const gpu_;
  std::vector<int> links_;
  std::atomic<bool> aborted_ = false;
  std::atomic<int> kernel_count_ = 0;
};

}  // namespace gpu_sim
