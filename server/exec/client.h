#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "core/limits.h"
#include "core/mutex.h"
#include "server/exec/event_table.h"
#include "server/exec/scheduler.h"
#include "server/memory/budget.h"
#include "server/memory/tensor_table.h"
#include "server/runtime/ids.h"
#include "server/runtime/quota.h"

namespace ferry::v1 {
class VersionInfo;
}  // namespace ferry::v1

namespace ferry::server {

struct ClientOptions {
  std::string name_space;
  absl::Duration idle_limit = absl::Seconds(60);
  bool end_with_stream = false;
};

// What the daemon holds for one connected client. Any thread may use it.
class Client {
 public:
  // Told why the client ended, as in "its process died".
  using EndHook = absl::AnyInvocable<void(const std::string& cause)>;

  Client(ClientOptions options, MemoryManager& memory, EventLoop& loop);

  const ClientOptions& options() const { return options_; }
  const std::string& secret() const { return secret_; }
  ClientId id() const { return id_; }
  EventLoop::Clock::time_point connected() const { return connected_; }
  TensorTable& tensors() { return tensors_; }
  EventTable& events() { return events_; }
  Scheduler& tasks() { return *tasks_; }

  // Bounds the bytes of this client's messages, mainly Read and Write, buffered in the daemon.
  const std::shared_ptr<Budget>& transfer_budget() const { return transfer_budget_; }

  const Quota& rank_slots() const { return rank_slots_; }
  const Quota& streams() const { return streams_; }
  const Quota& open_calls() const { return open_calls_; }
  const Quota& weights_calls() const { return weights_calls_; }
  const Quota& fetches() const { return fetches_; }

  // Held from checking an op until it is enqueued, so that ops take their places on streams in the
  // order in which they saw the tensors and took their sequence numbers.
  Mutex& submit_mutex() ABSL_LOCK_RETURNED(submit_mutex_) { return submit_mutex_; }

  // Keeps the version that a commit task has ended with, for the wait that reports that end.
  void NoteCommit(TaskId task_id, std::shared_ptr<const v1::VersionInfo> version);
  // Null for any other task.
  std::shared_ptr<const v1::VersionInfo> TakeCommit(TaskId task_id);

  // Restarts the idle time.
  void Touch() { last_active_ = EventLoop::Clock::now(); }
  // The client is not idle while anyone holds the result.
  std::shared_ptr<void> KeepActive() { return activity_; }
  absl::Duration IdleTime() const;

  // Runs the hook when the client ends, or now if it has. Returns an id for RemoveEndHook().
  uint64_t AddEndHook(EndHook hook);
  void RemoveEndHook(uint64_t id);

  // Runs the hooks and fails the tasks. The caller closes tensors(), since that is slow.
  void End(const std::string& cause);

 private:
  const ClientOptions options_;
  const std::string secret_;
  const ClientId id_;
  const EventLoop::Clock::time_point connected_ = EventLoop::Clock::now();
  TensorTable tensors_;
  EventTable events_;
  const std::shared_ptr<Budget> transfer_budget_;
  const std::shared_ptr<Scheduler> tasks_;
  const Quota rank_slots_{kMaxRankSlots, "this client", "groups; close some"};
  const Quota streams_{kMaxStreams, "this client", "Submit streams; use one"};
  const Quota open_calls_{kMaxOpenCalls, "this client", "unanswered calls; wait for some"};
  const Quota weights_calls_{kMaxWeightsCalls, "this client",
                             "publishes, tags and waits at once; wait for some"};
  const Quota fetches_{kMaxFetches, "this client", "fetches at once; wait for some"};
  Mutex submit_mutex_;
  std::atomic<EventLoop::Clock::time_point> last_active_ = EventLoop::Clock::now();
  const std::shared_ptr<void> activity_ = std::make_shared<char>();

  Mutex mutex_;
  std::map<uint64_t, EndHook> end_hooks_ ABSL_GUARDED_BY(mutex_);
  uint64_t hook_count_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<TaskId, std::shared_ptr<const v1::VersionInfo>> commits_ ABSL_GUARDED_BY(mutex_);
  std::optional<std::string> end_cause_ ABSL_GUARDED_BY(mutex_);
};

// The cause of an end that the client has asked for.
inline constexpr char kDisconnected[] = "it disconnected";

// What an ended client's calls fail with.
absl::Status ClientEndedError(absl::string_view cause);

}  // namespace ferry::server
