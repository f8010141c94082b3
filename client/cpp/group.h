#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "client/cpp/operand.h"
#include "client/cpp/task.h"
#include "core/reduction.h"
#include "core/status.h"

namespace ferry {

namespace v1 {
class Call;
}
namespace internal {
struct RankSlot;
}

struct CollectiveOptions {
  // Call Task::Wait() before returning.
  bool sync_op = true;
  // Run in order with the client's moves and conversions, and not beside them. Needs `sync_op`.
  bool use_calc_stream = false;
  // Default: the group's.
  std::optional<absl::Duration> timeout;
  // For libraries built on this client: their reason to refuse the call. The call then fails on all
  // ranks, whereas skipping it would leave the other ranks waiting.
  std::string refusal;
};

// One rank slot of a group. Copies share it; it is given up on Close(), or when its copies and
// its tasks are all gone. Any thread may call any method.
//
// All ranks must make the same collective calls in the same order. If they do not, or if one's call
// is refused, all get an error, no output changes, and the group stays usable. A timeout, an
// interruption or a lost rank ends the group, until Recover() or Shrink(). RanksAtFault() says whom
// an error blames.
class Group {
 public:
  int rank() const;
  int size() const;
  // By rank: the rank that it had before the Shrink() that made this group. Otherwise empty.
  const std::vector<int>& former_ranks() const;

  // Gives every rank all inputs. If the parts of `out` differ in shape, so may the inputs.
  absl::StatusOr<Task> AllGather(const Parts& out, const Operand& input,
                                 const CollectiveOptions& options = {}) const;

  // The same, except that an empty list is given new tensors.
  absl::StatusOr<Task> AllGather(std::vector<Tensor>& out, const Operand& input,
                                 const CollectiveOptions& options = {}) const;

  // Stacks the inputs in one new read-only tensor, which all ranks on a node share.
  struct Shared {
    Tensor tensor;
    Task task;
  };
  absl::StatusOr<Shared> AllGatherShared(const Operand& input,
                                         const CollectiveOptions& options = {}) const;

  // In place. All ranks get the same bits.
  absl::StatusOr<Task> AllReduce(const Operand& tensor, Reduction reduction = Reduction::kSum,
                                 const CollectiveOptions& options = {}) const;

  // In place on the root. The other ranks' tensors do not change.
  absl::StatusOr<Task> Reduce(const Operand& tensor, int root,
                              Reduction reduction = Reduction::kSum,
                              const CollectiveOptions& options = {}) const;

  // Gives each rank the reduction of the parts that all ranks have for it.
  absl::StatusOr<Task> ReduceScatter(const Operand& out, const Parts& input,
                                     Reduction reduction = Reduction::kSum,
                                     const CollectiveOptions& options = {}) const;

  absl::StatusOr<Task> Broadcast(const Operand& tensor, int root,
                                 const CollectiveOptions& options = {}) const;

  // `out` is ignored except on the root, where an empty list is given new tensors.
  absl::StatusOr<Task> Gather(const Parts& out, const Operand& input, int root,
                              const CollectiveOptions& options = {}) const;
  absl::StatusOr<Task> Gather(std::vector<Tensor>& out, const Operand& input, int root,
                              const CollectiveOptions& options = {}) const;

  // `input` is ignored except on the root.
  absl::StatusOr<Task> Scatter(const Operand& out, const Parts& input, int root,
                               const CollectiveOptions& options = {}) const;

  // Copies part j of rank i's input to part i of rank j's output.
  absl::StatusOr<Task> AllToAll(const Parts& out, const Parts& input,
                                const CollectiveOptions& options = {}) const;

  absl::StatusOr<Task> Barrier(const CollectiveOptions& options = {}) const;

  // Outside the order of the collectives: a send meets the oldest receive for its source and tag,
  // and neither ends before that. With no source, any rank will do; see Task::source_rank().
  absl::StatusOr<Task> Send(const Operand& tensor, int destination, int64_t tag = 0,
                            const CollectiveOptions& options = {}) const;
  absl::StatusOr<Task> Recv(const Operand& tensor, std::optional<int> source, int64_t tag = 0,
                            const CollectiveOptions& options = {}) const;

  // Ends the group if it still runs, and blocks until it has all its ranks again. Each other rank
  // calls this too, or Client::JoinGroup() if it is a new process. After an error, this and
  // Shrink() may still be called. The timeout defaults to the group's.
  absl::Status Recover(std::optional<absl::Duration> timeout = std::nullopt) const;

  // Like Recover(), but closes this group and returns one of the remaining ranks, in their old
  // order. Does not wait for ranks that have left or died, or that a Timeout has blamed.
  absl::StatusOr<Group> Shrink(std::optional<absl::Duration> timeout = std::nullopt) const;

  // Wait for the group's tasks first: a task that has not been waited for fails on all ranks.
  // Repeating Close() is harmless.
  absl::Status Close() const;

 private:
  friend class Client;
  template <typename Request, typename Response>
  class Call;

  Group(std::shared_ptr<internal::Stager> stager, uint64_t id, int rank, int size);

  std::shared_ptr<internal::RankSlot> slot_;
};

}  // namespace ferry
