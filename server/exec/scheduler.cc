#include "server/exec/scheduler.h"

#include <algorithm>
#include <atomic>

#include "core/limits.h"

namespace ferry::server {
namespace {

constexpr size_t kMaxWaitersPerTask = 64;

// Unique in the daemon, so that another client's task is simply not found.
TaskId NextTaskId() {
  static std::atomic<uint64_t> count = 0;
  return TaskId{++count};
}

absl::Status NoSuchTask(TaskId id) {
  return absl::NotFoundError(absl::StrFormat(
      "this client has no open task %d; its end has been reported, or it is another client's",
      Raw(id)));
}

bool UsesAbandonedStorage(const Op& op) {
  const auto abandoned = [](const Tensor& tensor) { return tensor.storage->abandoned.load(); };
  return std::ranges::any_of(op.reads, abandoned) || std::ranges::any_of(op.writes, abandoned);
}

}  // namespace

absl::StatusOr<TaskId> Scheduler::Enqueue(Op& op, Done& on_end) {
  const MutexLock lock(mutex_);
  FERRY_RETURN_IF_ERROR(closed_);
  if (unfinished_.size() + unreported_.size() >= kMaxOpenTasks) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "this client has reached the limit of %d open tasks; wait for some", kMaxOpenTasks));
  }
  const TaskId id = NextTaskId();
  Task& task = unfinished_[id];
  task.op = std::move(op);
  task.on_end = std::move(on_end);
  task.deadline =
      loop_.After(task.op.timeout, [weak = weak_from_this(), id, timeout = task.op.timeout] {
        if (const auto self = weak.lock()) {
          self->Interrupt(id, absl::DeadlineExceededError(
                                  absl::StrFormat("the op did not end within its timeout of %s",
                                                  absl::FormatDuration(timeout))));
        }
      });
  task.cleared_from = id;
  hazards_.Add(id, task.op);
  std::set<TaskId>& stream = streams_[task.op.stream];
  if (stream.empty() || task.op.stream == StreamId::kNone) candidates_.insert(id);
  stream.insert(id);
  return id;
}

void Scheduler::StartReady() {
  MutexLock lock(mutex_);
  // An op may end synchronously and re-enter here. Loop instead, to bound the stack.
  if (std::exchange(starting_, true)) return;
  while (const std::optional<TaskId> id = FindReady()) {
    Task& task = unfinished_.at(*id);
    task.started = true;
    auto start = std::move(task.op.start);
    const bool doomed = UsesAbandonedStorage(task.op);
    const Launcher launcher = LauncherFor(task);
    lock.unlock();
    if (doomed) {
      Finish(*id, absl::CancelledError("the op that was to fill one of this op's tensors failed"));
    } else {
      start(launcher, [self = shared_from_this(), id = *id](absl::Status outcome) {
        self->Finish(id, std::move(outcome));
      });
    }
    start = nullptr;
    lock.lock();
  }
  starting_ = false;
}

std::optional<TaskId> Scheduler::FindReady() {
  while (closed_.ok() && !candidates_.empty()) {
    const auto found = unfinished_.find(candidates_.extract(candidates_.begin()).value());
    if (found == unfinished_.end() || found->second.started) continue;
    auto& [id, task] = *found;
    const TaskId blocker = hazards_.FindBlocker(task.op, task.cleared_from);
    if (blocker == TaskId{}) return id;
    task.cleared_from = blocker;
    unfinished_.at(blocker).dependents.push_back(id);
  }
  return std::nullopt;
}

void Scheduler::LeaveStream(TaskId id, StreamId stream) {
  std::set<TaskId>& ids = streams_.at(stream);
  const bool was_first = *ids.begin() == id;
  ids.erase(id);
  if (ids.empty()) {
    streams_.erase(stream);
  } else if (was_first && stream != StreamId::kNone) {
    candidates_.insert(*ids.begin());
  }
}

Launcher Scheduler::LauncherFor(const Task& task) {
  // The scheduler lives for as long as the op holds its Done.
  return [this, stream = task.op.stream, stop = task.stop.get_token()](Device& device,
                                                                       Kernel kernel, Done done) {
    const absl::StatusOr<Queue*> queue = QueueFor(stream, device);
    if (!queue.ok()) return done(queue.status());
    (*queue)->Launch(std::move(kernel), stop, std::move(done));
  };
}

absl::StatusOr<Queue*> Scheduler::QueueFor(StreamId stream, Device& device) {
  const MutexLock lock(mutex_);
  std::unique_ptr<Queue>& queue = queues_[{stream, &device}];
  if (queue == nullptr) {
    FERRY_ASSIGN_OR_RETURN(queue, device.NewQueue());
  }
  return queue.get();
}

void Scheduler::Interrupt(TaskId id, const absl::Status& reason) {
  MutexLock lock(mutex_);
  const auto found = unfinished_.find(id);
  if (found == unfinished_.end()) return;
  Task& task = found->second;
  if (task.finishing || !task.interruption.ok()) return;
  task.interruption = reason;
  auto interrupt = std::move(task.op.interrupt);
  std::stop_source stop = task.stop;
  const bool was_running = std::exchange(task.started, true);
  lock.unlock();

  stop.request_stop();
  if (interrupt) interrupt(reason);
  if (!was_running) Finish(id, reason);
}

void Scheduler::Finish(TaskId id, absl::Status outcome) {
  MutexLock lock(mutex_);
  Task& task = unfinished_.at(id);
  task.finishing = true;
  if (!outcome.ok() && !task.interruption.ok() &&
      (absl::IsCancelled(outcome) || !absl::IsDeadlineExceeded(task.interruption))) {
    outcome = task.interruption;
  }
  // Run `finish` before removing the task, so that dependent tasks cannot start ahead of it.
  if (auto finish = std::move(task.op.finish)) {
    lock.unlock();
    std::exchange(finish, nullptr)(outcome);
    lock.lock();
  }

  Task ended = std::move(task);
  unfinished_.erase(id);
  hazards_.Remove(id, ended.op);
  LeaveStream(id, ended.op.stream);
  candidates_.insert(ended.dependents.begin(), ended.dependents.end());
  const auto is_unheard = [](const auto& waiter) { return waiter.second.unheard.stop_requested(); };
  if (!ended.on_end && std::ranges::all_of(ended.waiters, is_unheard)) unreported_[id] = outcome;
  lock.unlock();

  loop_.Cancel(ended.deadline);
  ended.op = {};  // Frees the op's memory before the client gets the reply.
  if (ended.on_end) ended.on_end(outcome);
  for (auto& [waiter_id, waiter] : ended.waiters) {
    loop_.Cancel(waiter.timer);
    waiter.reply(outcome.ok() ? absl::StatusOr<bool>(true) : outcome);
  }
  StartReady();
}

void Scheduler::Wait(TaskId id, absl::Duration timeout, std::stop_token unheard,
                     Reply<bool> reply) {
  MutexLock lock(mutex_);
  absl::StatusOr<bool> answer = true;
  if (const auto ended = unreported_.extract(id)) {
    if (!ended.mapped().ok()) answer = ended.mapped();
  } else if (const auto task = unfinished_.find(id); task == unfinished_.end()) {
    answer = NoSuchTask(id);
  } else if (task->second.waiters.size() >= kMaxWaitersPerTask) {
    answer = absl::ResourceExhaustedError(
        absl::StrFormat("task %d has reached the limit of %d waiting calls; use one of those",
                        Raw(id), kMaxWaitersPerTask));
  } else {
    const uint64_t waiter_id = ++waiter_count_;
    const auto give_up = [weak = weak_from_this(), id, waiter_id] {
      if (const auto self = weak.lock()) self->GiveUpWaiting(id, waiter_id);
    };
    task->second.waiters[waiter_id] = {std::move(reply), loop_.After(timeout, give_up),
                                       std::move(unheard)};
    return;
  }
  lock.unlock();
  reply(std::move(answer));
}

void Scheduler::GiveUpWaiting(TaskId id, uint64_t waiter_id) {
  MutexLock lock(mutex_);
  const auto task = unfinished_.find(id);
  if (task == unfinished_.end()) return;
  const auto waiter = task->second.waiters.extract(waiter_id);
  lock.unlock();
  if (waiter) waiter.mapped().reply(false);
}

absl::Status Scheduler::Cancel(TaskId id) {
  {
    const MutexLock lock(mutex_);
    if (!unfinished_.contains(id) && !unreported_.contains(id)) return NoSuchTask(id);
  }
  Interrupt(id, absl::CancelledError("the op was cancelled"));
  return absl::OkStatus();
}

void Scheduler::Close(const absl::Status& reason) {
  std::vector<TaskId> ids;
  {
    const MutexLock lock(mutex_);
    closed_ = reason;
    for (const auto& [id, task] : unfinished_) ids.push_back(id);
  }
  for (const TaskId id : ids) Interrupt(id, reason);
}

int64_t Scheduler::open_task_count() {
  const MutexLock lock(mutex_);
  return std::ssize(unfinished_) + std::ssize(unreported_);
}

}  // namespace ferry::server
