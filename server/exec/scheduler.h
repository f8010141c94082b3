#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "core/mutex.h"
#include "server/exec/hazards.h"
#include "server/exec/op.h"
#include "server/runtime/event_loop.h"

namespace ferry::server {

// Runs one client's ops as tasks. A task starts when it is first on its stream, and no earlier
// unfinished task overlaps it where either writes. Streams are queues, not threads: whichever
// thread ends a task starts the next. Any thread may call it, and callbacks run outside its lock.
class Scheduler : public std::enable_shared_from_this<Scheduler> {
 public:
  explicit Scheduler(EventLoop& loop) : loop_(loop) {}

  // Queues the op and starts its deadline, but runs nothing: call StartReady() next. With `on_end`
  // the task closes as it ends; without, when Wait() has reported it. On an error, `op` and
  // `on_end` are left as they were.
  absl::StatusOr<TaskId> Enqueue(Op& op, Done& on_end);
  void StartReady();

  // Replies true or the task's error when it has ended, or false after `timeout`. A reply after
  // `unheard` has been requested does not count as reporting the end.
  void Wait(TaskId id, absl::Duration timeout, std::stop_token unheard, Reply<bool> reply);

  absl::Status Cancel(TaskId id);

  // Interrupts all tasks, and refuses new ones.
  void Close(const absl::Status& reason);

  int64_t open_task_count();

 private:
  struct Waiter {
    Reply<bool> reply;
    EventLoop::Timer timer;
    std::stop_token unheard;
  };
  struct Task {
    Op op;
    Done on_end;
    EventLoop::Timer deadline;
    bool started = false;            // Or picked to fail without starting.
    bool finishing = false;          // Its outcome is settled.
    TaskId cleared_from = {};        // No task with this id or a higher one blocks it.
    std::vector<TaskId> dependents;  // Tasks to recheck when this one ends.
    std::stop_source stop;
    absl::Status interruption;
    std::map<uint64_t, Waiter> waiters;
  };

  std::optional<TaskId> FindReady() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void LeaveStream(TaskId id, StreamId stream) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Launcher LauncherFor(const Task& task);
  absl::StatusOr<Queue*> QueueFor(StreamId stream, Device& device);
  void Interrupt(TaskId id, const absl::Status& reason);
  void Finish(TaskId id, absl::Status outcome);
  void GiveUpWaiting(TaskId id, uint64_t waiter_id);

  EventLoop& loop_;

  Mutex mutex_;
  std::map<TaskId, Task> unfinished_ ABSL_GUARDED_BY(mutex_);
  std::map<TaskId, absl::Status> unreported_ ABSL_GUARDED_BY(mutex_);
  std::map<StreamId, std::set<TaskId>> streams_ ABSL_GUARDED_BY(mutex_);
  Hazards hazards_ ABSL_GUARDED_BY(mutex_);
  // Tasks that may be ready: not blocked by their stream, nor by a known hazard.
  std::set<TaskId> candidates_ ABSL_GUARDED_BY(mutex_);
  std::map<std::pair<StreamId, const Device*>, std::unique_ptr<Queue>> queues_
      ABSL_GUARDED_BY(mutex_);
  uint64_t waiter_count_ ABSL_GUARDED_BY(mutex_) = 0;
  bool starting_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status closed_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ferry::server
