// Collectives as calls of NCCL or FlagCX.
#pragma once

#include <vector>

#include "server/comm/communicator.h"

namespace ferry::server {

struct CclCall {
  enum class Kind {
    kAllGather,
    kAllReduce,
    kBroadcast,
    kReduce,
    kReduceScatter,
    kSend,
    kRecv,
    kCopy
  };

  Kind kind = Kind::kCopy;
  const std::byte* in = nullptr;
  std::byte* out = nullptr;
  size_t count = 0;
  int peer = 0;  // Or the root.
  int type = 1;  // The libraries' codes. The defaults are uint8 and sum.
  int op = 0;
};

// Whether the libraries give this collective's documented result. The others go through the host.
bool CclServes(const Collective& collective);

// Whether the blocks are equal in size and contiguous. If so on all ranks, one call suffices.
bool IsPacked(const RankBuffers& buffers);

// One rank's calls, to be made as one group. Requires CclServes(collective).
std::vector<CclCall> PlanCalls(const Collective& collective, int rank, const RankBuffers& buffers,
                               bool all_packed);

}  // namespace ferry::server
