#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/reduction.h"
#include "core/shape.h"

namespace ferry {

// What carries a collective's bytes. Gloo's are on the host.
enum class Backend { kGloo, kNccl, kFlagcx };

absl::string_view NameOf(Backend backend);

// One rank's collective call, as far as the other ranks must agree with it.
struct Collective {
  enum class Kind {
    kBarrier,
    kAllGather,
    kAllGatherShared,
    kAllReduce,
    kAllToAll,
    kBroadcast,
    kGather,
    kReduce,
    kReduceScatter,
    kScatter,
  };

  bool has_root() const;
  bool reduces() const;
  bool is_uneven() const { return !send_counts.empty(); }

  // As in "reduce(float32[2,3], root=0, op=sum)".
  std::string ToString() const;

  // These are the same on all ranks.
  Kind kind = Kind::kBarrier;
  DType dtype = DType::kUInt8;
  Shape shape = {0};  // Of one rank's part. Unused if the call is uneven.
  int root = 0;
  Reduction reduction = Reduction::kSum;

  // In an uneven call: the elements that this rank has for each rank, and expects from each.
  std::vector<int64_t> send_counts;
  std::vector<int64_t> receive_counts;

  Backend backend = Backend::kGloo;  // The same on all ranks.
};

absl::string_view NameOf(Collective::Kind kind);

}  // namespace ferry
