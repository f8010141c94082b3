// The arguments and results of weight sync. Its methods are Client's; docs/weights.md has the
// rules.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "client/cpp/group.h"
#include "client/cpp/operand.h"
#include "core/layout.h"
#include "core/name_patterns.h"
#include "proto/weights.pb.h"

namespace ferry {

namespace internal {
struct Contents;
class WeightSync;
}  // namespace internal

// An entry of a state dict. Shards of one global tensor may have the same name.
struct Weight {
  std::string name;
  Operand tensor;
  // Default: a Tensor's own, or else it is all of the global tensor. A layout overrides it.
  std::optional<Shard> shard;
  // For a shard that is no box: by axis, the ranges of the global tensor that it has back to back.
  // The shard's offset on such an axis is ignored.
  std::map<int, std::vector<Interval>> stripes;
};
using StateDict = std::vector<Weight>;

// The job that a process belongs to.
struct LaunchId {
  std::string name;        // The same on all its ranks. Empty if it is not known.
  bool is_reused = false;  // The launcher keeps the name when it restarts the job.
};

struct PublishOptions {
  int64_t version = 0;  // A label. Versions are ordered by their commits.
  int rank = 0;
  int size = 1;
  // If set, the state dict has this layout's buffers for the rank. Only its shapes matter.
  const Layout* layout = nullptr;
  // Casts the floating-point tensors of two or more dimensions as they are copied, except for FP8
  // and its scales.
  std::optional<DType> dtype;
  // Where Publish() makes its copy. From a GPU, the daemon then moves the copy to the host.
  std::string device = "cpu";
  int keep = 2;
  // Only shards of one run combine. Default: `launch`, or with a size of 1, this client.
  std::string run;
  std::string metadata;  // Python reads it as JSON.
  // How long to wait for the other ranks.
  absl::Duration timeout = absl::Seconds(600);
  // Stands in for `run`. Default: from the variables of torchrun, Slurm or MPI.
  std::optional<LaunchId> launch;
  // A one-off publish, which fences no run and fails while the model's trainer is connected. A
  // `keep` of 0 then means the model's.
  bool guest = false;
  // Dtypes by entry name. The last match wins, and overrides `dtype`.
  std::vector<DTypeChoice> dtypes;
  // Patterns of the entries that may differ between ranks, such as BatchNorm's statistics. Readers
  // get the lowest rank's.
  std::vector<std::string> per_rank;
};

// The numbers are those of ferry.v1.Quantization.
enum class Quantization {
  kNone,
  kFp8,       // With a NAME_scale for each matrix, or for each part of one that vLLM fuses.
  kFp8Block,  // With a NAME_scale_inv for each block of 128 by 128.
};

struct FetchOptions {
  // Default: the newest.
  std::optional<int64_t> version;
  // A serial. With this, the call waits for a later commit; 0 waits for the first.
  std::optional<uint64_t> newer_than;
  // Only these buffers. Default: all.
  std::vector<std::string> names;
  // Filled in place, and only from a whole and verified copy. Its FP8 tensors are the ones that
  // `quantize` converts, and their scales must be in it too.
  const StateDict* into = nullptr;
  // With neither this nor `into`, the buffers are whole tensors. Only its shapes matter. Without
  // `names`, it must have a place for every published tensor, and `into` must have all its buffers.
  const Layout* layout = nullptr;
  std::optional<int> rank;  // In the layout. Default: the group's.
  // Of the floating-point results of two or more dimensions, except scales. Default: as published.
  std::optional<DType> dtype;
  std::string device = "cpu";  // Of the results.
  Quantization quantize = Quantization::kNone;
  // If set, all ranks make the call, and all get the same version, or all an error and no write.
  std::optional<Group> group;
  // How long to wait for a version, and for the group's other ranks. The transfer gets 600 s more.
  absl::Duration timeout = absl::Seconds(600);
  // As in CollectiveOptions.
  std::string refusal;
  // Dtypes by buffer name. The last match wins, and overrides `dtype`.
  std::vector<DTypeChoice> dtypes;
  // Patterns of the tensors to leave out. With `layout` or `into`, they apply only to tensors that
  // have no place there.
  std::vector<std::string> ignore;
};

// What a version holds.
struct VersionContents {
  v1::VersionInfo info;
  std::vector<TensorSpec> tensors;
  // For each tensor: its own index, or that of an earlier one which it is tied to.
  std::vector<int> tied_to;
};

// What Client::Fetch() has got. Its tensors never change, and it leases them from the daemon for as
// long as it or any of them lives.
class Fetched {
 public:
  const v1::VersionInfo& info() const { return info_; }

  // Over the network, for this call: by the daemon, and by a remote client for `into`.
  int64_t bytes_received() const { return bytes_received_; }

  // Includes the scales of quantized buffers.
  const std::vector<TensorSpec>& buffers() const;

  // On the host it is read-only, and shared with the node's other readers. Not for `into`.
  absl::StatusOr<Tensor> Get(const std::string& name) const;

 private:
  friend class internal::WeightSync;

  v1::VersionInfo info_;
  int64_t bytes_received_ = 0;
  std::shared_ptr<const internal::Contents> contents_;
  std::optional<Tensor> bytes_;
};

}  // namespace ferry
