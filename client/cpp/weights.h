// The arguments and results of weight sync. Its methods are Client's; docs/weight-rules.md has the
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

// Which of a model's versions a call means. Default: the newest.
struct VersionRef {
  VersionRef() = default;
  // NOLINTBEGIN(google-explicit-constructor): a call takes any of these.
  VersionRef(std::nullopt_t) {}
  VersionRef(int64_t number) : label(number) {}
  VersionRef(std::optional<int64_t> number) : label(number) {}
  VersionRef(const v1::VersionInfo& info) : id(info.id()) {}
  // NOLINTEND(google-explicit-constructor)

  static VersionRef Tagged(std::string name) {
    VersionRef tagged;
    tagged.tag = std::move(name);
    return tagged;
  }

  std::optional<int64_t> label;  // The newest that was published under this number.
  std::string tag;
  uint64_t id = 0;  // That very version.
};

// Small files by name, such as "tokenizer.json".
using SmallFiles = std::map<std::string, std::string>;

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
  // The version carries these, for FetchFiles() and ferry export. One rank's giving them is enough.
  SmallFiles files;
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
  // Instead of `version`; see VersionRef.
  std::string tag;
  uint64_t id = 0;
  // The name under which Readers() shows that this has been applied. Default: "HOST:PID".
  std::string reader;
  // False if the caller will not serve the result, or only later; see ReportApplied().
  bool applied = true;
};

// What a version holds.
struct VersionContents {
  v1::VersionInfo info;
  std::vector<TensorSpec> tensors;
  // For each tensor: its own index, or that of an earlier one which it is tied to.
  std::vector<int> tied_to;
  std::map<std::string, int64_t> file_sizes;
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

// A fetch that waits for its version, and for the transfer, on no thread. Only Finish() writes
// `into`, so destroying this before that cancels the fetch. For one thread at a time.
class PendingFetch {
 public:
  class Steps {
   public:
    virtual ~Steps() = default;
    virtual const Task& task() const = 0;
    virtual absl::Status Open() = 0;
    virtual absl::StatusOr<Fetched> Finish() = 0;
  };
  explicit PendingFetch(std::shared_ptr<Steps> steps) : steps_(std::move(steps)) {}

  // Ends when only local work is left. With a group, the ranks' agreement and the transfer are too.
  const Task& task() const { return steps_->task(); }

  // Waits for the task, and does all else that can fail or be interrupted. May be repeated.
  absl::Status Open() const { return steps_->Open(); }

  // Open(), and then the write. Call it once.
  absl::StatusOr<Fetched> Finish() const { return steps_->Finish(); }

 private:
  std::shared_ptr<Steps> steps_;
};

}  // namespace ferry
