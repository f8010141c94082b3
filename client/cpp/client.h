// The C++ client. Start here; docs/operations.md says what each op means.
//
//   FERRY_ASSIGN_OR_RETURN(Client client, Client::Connect());
//   FERRY_ASSIGN_OR_RETURN(Tensor master, client.Zeros({1024, 1024}, DType::kFloat32));
//   FERRY_ASSIGN_OR_RETURN(Tensor weights, client.Empty({1024, 1024}, DType::kBFloat16));
//   FERRY_RETURN_IF_ERROR(client.Move(master, weights));
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/time/time.h"
#include "client/cpp/group.h"
#include "client/cpp/operand.h"
#include "client/cpp/tensor.h"
#include "client/cpp/weights.h"
#include "core/block_intervals.h"
#include "core/interval.h"
#include "core/os/tls.h"
#include "core/scale_grid.h"
#include "core/status.h"
#include "plan/reshape.h"
#include "plan/transfer.h"
#include "proto/node.pb.h"

namespace ferry {

namespace v1 {
class Call;
class Intervals;
class Result;
}  // namespace v1

namespace internal {
class Staging;
class WeightSync;
}  // namespace internal

struct ConnectOptions {
  // unix:PATH or HOST:PORT. If empty: $FERRY_ADDRESS, or else this user's daemon on this node,
  // whose socket is $FERRY_SOCKET or the default one.
  std::string address;
  // For HOST:PORT. If empty: the contents of $FERRY_TOKEN_FILE, if that is set.
  std::string token;
  // Keeps the group and model names of different jobs apart.
  std::string name_space;
  // A remote client ends if its process is frozen or cut off for this long.
  absl::Duration idle_limit = absl::Seconds(60);
  // Connects even to a daemon that is shutting down, or is of an older release, only to inspect it.
  bool even_if_draining = false;

  // Whether to start this user's daemon if there is no address and it is not running. It serves all
  // the user's processes, and exits a minute after the last has gone, unless it holds weights.
  bool start_daemon = true;
  // The ferryd to start. If empty: the one beside the running program, or else the one on PATH.
  std::string daemon_program;
  // "NAME=value" entries to add to that daemon's environment.
  std::vector<std::string> daemon_environment;

  // Optional. A waiting thread calls this every 50 ms. On true the wait ends with Cancelled, and
  // the call is cancelled too, unless the wait is Task::Wait().
  std::function<bool()> interrupted;

  // Optional. Gives the CUstream, or cudaStream_t, in which the calling thread works on a GPU.
  // Default: the default stream.
  std::function<void*(int gpu)> current_stream;

  // For HOST:PORT. Empty fields default to $FERRY_TLS_CA, $FERRY_TLS_CERT and $FERRY_TLS_KEY.
  TlsFiles tls;

  // Optional. Returns the program's cached GPU memory to the driver, and says whether there may
  // have been any. An allocation that finds the GPU full calls this, and then retries once.
  std::function<bool()> free_gpu_cache;
};

struct TensorOptions {
  // Or "cuda:N", in this process's numbering; in the daemon's if the client is remote or GPU-less.
  std::string device = "cpu";
  std::optional<Shard> shard;
};

// A list of intervals, or an int64[n,2] tensor that holds one; see Client::UploadIntervals().
using Intervals = std::variant<absl::Span<const Interval>, Tensor>;

struct Fp8Options {
  // An FP8 dtype. Default: the FP8 tensor's own, or E4M3FN if that is uint8.
  std::optional<DType> format;
  // Encoding divides by it, and decoding multiplies.
  float scale = 1;
  // Instead of `scale`: one float32 for each index of `axis`, as an engine has for each head of a
  // KV cache. On the source's device.
  std::optional<Operand> scales;
  std::optional<int> axis;
};

struct GroupOptions {
  // What carries tensors that are on a GPU: "nccl", "flagcx", or "gloo" through the host. "auto" is
  // NCCL, except that joining works without it.
  std::string backend = "auto";
  // For joining, and for each collective.
  absl::Duration timeout = absl::Seconds(600);
};

// One client of one daemon. Copies share it, and any thread may call any method. Ops block until
// they have ended, and one that is refused changes nothing. It ends on Close(), or as on Abort()
// when its copies and its tensors are all gone.
class Client {
 public:
  static absl::StatusOr<Client> Connect(const ConnectOptions& options = {});

  // Fails its tasks, leaves its groups and frees its tensors. Mappings stay valid. It returns what
  // CheckPublishes() would, and prints that too, so the result may be ignored. The reference lasts
  // until this thread's next Close().
  const absl::Status& Close() const;

  // Close() for a program that has failed. Waits for no publish, and the daemon treats it as a
  // crash, so the client's pending shards never combine with those of a restarted job.
  void Abort() const;

  // Whether tensors can be mapped.
  bool is_local() const;

  // With `whole_cluster`, the daemon asks the others too, and says who waits for whom.
  absl::StatusOr<v1::NodeStatus> GetStatus(bool whole_cluster = false) const;

  // The recent and unfinished ops of one of the cluster's members, or by default of this daemon.
  absl::StatusOr<v1::Trace> GetTrace(uint64_t member_id = 0) const;

  // What the daemon finds of its GPUs, libraries, sockets, limits and peers.
  absl::StatusOr<v1::Diagnosis> Diagnose() const;

  absl::StatusOr<Tensor> Empty(const Shape& shape, DType dtype,
                               const TensorOptions& options = {}) const;
  absl::StatusOr<Tensor> Zeros(const Shape& shape, DType dtype,
                               const TensorOptions& options = {}) const;

  // A tensor with a copy of `size` bytes.
  absl::StatusOr<Tensor> FromBytes(const void* data, int64_t size, const Shape& shape, DType dtype,
                                   const TensorOptions& options = {}) const;

  // A tensor with a copy of the array.
  absl::StatusOr<Tensor> FromArray(const Array& array, const TensorOptions& options = {}) const;

  // Copies with broadcasting and casting.
  absl::Status Copy(const Operand& source, const Operand& destination) const;

  // Like Copy(), and then leaves `source` with shape [0].
  absl::Status Move(const Tensor& source, const Operand& destination) const;

  // Copies the source's intervals back to back, in the order given, to `out` or to a new 1-d tensor
  // or array. If the source is an array, only the intervals are read.
  absl::StatusOr<Tensor> SliceIntervals(const Tensor& source, const Intervals& intervals) const;
  absl::StatusOr<Array> SliceIntervals(const Array& source, const Intervals& intervals) const;
  absl::Status SliceIntervals(const Operand& source, const Intervals& intervals,
                              const Operand& out) const;

  // The inverse: writes the packed source to the destination's intervals, which must not overlap.
  absl::Status SetIntervals(const Operand& source, const Operand& destination,
                            const Intervals& intervals) const;

  // Stores a list in the daemon, so that repeated calls need not send it again.
  absl::StatusOr<Tensor> UploadIntervals(absl::Span<const Interval> intervals) const;

  // To or from FP8; the dtypes give the direction.
  absl::Status ConvertFp8(const Operand& source, const Operand& destination,
                          const Fp8Options& options = {}) const;

  // To E4M3FN or uint8 `codes` of the source's shape, and float32 `scales` of ShapeOfScales(). A
  // scale is its elements' largest finite magnitude over 448, or 1 where that is 0.
  absl::Status QuantizeFp8(const Operand& source, const Operand& codes, const Operand& scales,
                           const Scaling& scaling = {}) const;

  // Writes each code times its scale.
  absl::Status DequantizeFp8(const Operand& codes, const Operand& scales,
                             const Operand& destination, const Scaling& scaling = {}) const;

  // Takes one rank slot of a named group, and blocks until all are taken, through any daemons of
  // the cluster.
  absl::StatusOr<Group> JoinGroup(const std::string& name, int rank, int size,
                                  const GroupOptions& options = {}) const;

  // Copies this rank's part of a version into the daemon, and returns. The task ends when the
  // version commits, which takes all ranks. Waiting is optional: if nobody sees a failure, the next
  // Publish() returns that error and publishes nothing, or else Close() returns it.
  absl::StatusOr<Task> Publish(const std::string& model, const StateDict& state,
                               const PublishOptions& options) const;

  // Returns, once, the error of publishes that have failed with nobody waiting. It first waits
  // briefly for the outcomes of recent ones, but not for ranks that have yet to publish.
  absl::Status CheckPublishes() const;

  // Blocks until this node has a whole and verified copy of a version, in the layout wanted.
  absl::StatusOr<Fetched> Fetch(const std::string& model, const FetchOptions& options = {}) const;

  // Fetch() for an event loop. The options' `into` and `layout` must outlive the result.
  PendingFetch StartFetch(const std::string& model, const FetchOptions& options = {}) const;

  // Starts Fetch()'s copy in the background. Writes nothing to `into`, and needs no other rank.
  absl::StatusOr<Task> Prefetch(const std::string& model, const FetchOptions& options = {}) const;

  // A `timeout` below is for a version that is about to commit, or to be reported to a restarted
  // coordinator, and for the disks.
  static constexpr absl::Duration kTimeout = absl::Seconds(600);

  // Lists a version's tensors and small files, and fetches none.
  absl::StatusOr<VersionContents> Describe(const std::string& model, const VersionRef& version = {},
                                           absl::Duration timeout = kTimeout) const;

  absl::StatusOr<SmallFiles> FetchFiles(const std::string& model, const VersionRef& version = {},
                                        absl::Duration timeout = kTimeout) const;

  // Names a version, which `keep` then spares. With --state_dir, blocks until both are on disk.
  absl::StatusOr<v1::VersionInfo> Tag(const std::string& model, const std::string& tag,
                                      const VersionRef& version = {},
                                      absl::Duration timeout = kTimeout) const;
  absl::Status Untag(const std::string& model, const std::string& tag) const;

  // Commits a version again under a new serial, so that every follower switches to it.
  absl::StatusOr<v1::VersionInfo> RollBack(const std::string& model, const VersionRef& version,
                                           absl::Duration timeout = kTimeout) const;

  // Blocks until every byte of a version is in a --state_dir.
  absl::StatusOr<v1::VersionInfo> WaitForDisk(const std::string& model,
                                              const VersionRef& version = {},
                                              absl::Duration timeout = kTimeout) const;

  // The live readers of all nodes. With no name, those of all models in the namespace.
  absl::StatusOr<std::vector<v1::Reader>> Readers(const std::string& model = "") const;

  // Blocks until `count` readers have applied this serial or a later one, and returns those that
  // have. A count of 0 means all that there are, and at least one.
  absl::StatusOr<std::vector<v1::Reader>> WaitForReaders(const std::string& model, uint64_t serial,
                                                         int count = 0,
                                                         absl::Duration timeout = kTimeout) const;

  // Says what a reader serves, after a fetch with `applied` false. With an empty `version`, it
  // serves nothing any more.
  absl::Status ReportApplied(const std::string& model, const v1::VersionInfo& version,
                             const std::string& reader = "") const;

  // Oldest first. With no name, those of all models in the namespace.
  absl::StatusOr<std::vector<v1::VersionInfo>> Versions(const std::string& model = "") const;

  // Frees one version, or all, on every node. Returns the dropped versions, or NotFound if none.
  absl::StatusOr<std::vector<v1::VersionInfo>> Drop(
      const std::string& model, std::optional<int64_t> version = std::nullopt) const;
  // Only that one, and not the others with its label.
  absl::StatusOr<std::vector<v1::VersionInfo>> DropOnly(const v1::VersionInfo& version) const;

  // See plan/reshape.h.
  absl::StatusOr<ReshapeMap> PlanReshape(const Topology& source, const Topology& target) const;
  absl::StatusOr<bool> CanReshape(const Topology& source, const Topology& target) const;

  // Runs plan/transfer.h's PlanTransfer() in the daemon. Past 2^20 copies, call that one directly.
  absl::StatusOr<TransferPlan> PlanTransfer(const Layout& source, const Layout& target,
                                            std::optional<int> node = std::nullopt) const;

 private:
  explicit Client(std::shared_ptr<internal::Connection> connection);

  absl::StatusOr<Tensor> Allocate(const Shape& shape, DType dtype, const TensorOptions& options,
                                  bool zeroed) const;

  // Makes `call`, of which `request` is a part, with these operands, and any that `add_more` adds.
  template <typename Request>
  absl::StatusOr<v1::Result> CallBetween(
      const Operand& source, const Operand& destination, v1::Call& call, Request& request,
      const std::function<void(internal::Staging&)>& add_more = nullptr) const;

  // Adds any late error: an op that succeeded may have read the output of a failed collective.
  absl::Status Conclude(const absl::StatusOr<v1::Result>& result) const;

  // Returns the tensor that the call must keep alive, if the list is in one.
  absl::StatusOr<std::optional<Tensor>> Encode(const Intervals& intervals,
                                               v1::Intervals& proto) const;

  std::shared_ptr<internal::Connection> connection_;
  std::shared_ptr<internal::Stager> stager_;
  std::shared_ptr<internal::WeightSync> weights_;
};

}  // namespace ferry
