#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/time/time.h"
#include "client/cpp/tensor.h"
#include "core/status.h"

namespace ferry {

namespace v1 {
class Call;
class Result;
}  // namespace v1
namespace internal {
struct Seat;
}

// A collective that has been accepted. Dropping this does not stop it. Any thread may call any
// method.
class Task {
 public:
  // Blocks until it has ended, and returns its outcome, as often as asked. If `timeout` passes
  // first, that is DeadlineExceeded, and the task goes on.
  absl::Status Wait(absl::Duration timeout = absl::InfiniteDuration()) const;

  bool done() const;

  // Unless the task has ended, this ends the group, on all ranks.
  void Cancel() const;

 private:
  friend class Group;
  struct Running;

  std::shared_ptr<const Running> running_;  // Null if it had ended when the call returned.
};

struct CollectiveOptions {
  // Return only when it has ended.
  bool sync_op = true;
  // Run in order with the client's moves and conversions, and not beside them. Needs `sync_op`.
  bool use_calc_stream = false;
  // Default: the group's.
  std::optional<absl::Duration> timeout;
};

// One rank's seat in a group. Copies share it; it is given up on Close(), or when its copies and
// its tasks are all gone.
//
// All ranks must make the same collective calls in the same order. If they do not, or if one's call
// is refused, all get an error, no output changes, and the group stays usable. A timeout or a lost
// rank ends the group. RanksAtFault() says whom an error blames.
class Group {
 public:
  int rank() const;
  int size() const;

  // `out` has one tensor like `input` for each rank; or it is empty, and is given new ones.
  absl::StatusOr<Task> AllGather(std::vector<Tensor>& out, const Tensor& input,
                                 const CollectiveOptions& options = {}) const;

  // `out` has size() * input.numel() elements, in any shape.
  absl::StatusOr<Task> AllGather(const Tensor& out, const Tensor& input,
                                 const CollectiveOptions& options = {}) const;

  absl::StatusOr<Task> Barrier(const CollectiveOptions& options = {}) const;

  // Wait for its tasks first: an unfinished one fails on all ranks. Repeating it is harmless.
  absl::Status Close() const;

 private:
  friend class Client;
  Group(std::shared_ptr<internal::Connection> connection, uint64_t id, int rank, int size);

  // `encoded` says how encoding the outputs went.
  absl::StatusOr<v1::Result> CallAllGather(v1::Call call, absl::Status encoded, const Tensor& input,
                                           const CollectiveOptions& options) const;
  Task Track(uint64_t task_id) const;

  std::shared_ptr<internal::Seat> seat_;
};

}  // namespace ferry
