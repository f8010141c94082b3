#include "server/exec/client.h"

#include "absl/strings/str_cat.h"
#include "core/os/secret.h"

namespace ferry::server {

Client::Client(ClientOptions options, MemoryManager& memory, EventLoop& loop)
    : options_(std::move(options)),
      secret_(RandomSecret()),
      id_(ClientId{RandomId()}),
      tensors_(memory),
      transfer_budget_(std::make_shared<Budget>(
          8 * kMaxTransferBytes, "this client's pending reads and writes", "wait for some to end")),
      tasks_(std::make_shared<Scheduler>(loop)) {}

absl::Duration Client::IdleTime() const {
  if (activity_.use_count() > 1) return absl::ZeroDuration();
  return absl::FromChrono(EventLoop::Clock::now() - last_active_.load());
}

void Client::NoteCommit(TaskId task_id, std::shared_ptr<const v1::VersionInfo> version) {
  const MutexLock lock(mutex_);
  commits_[task_id] = std::move(version);
  if (commits_.size() > kMaxWeightsCalls) commits_.erase(commits_.begin());
}

std::shared_ptr<const v1::VersionInfo> Client::TakeCommit(TaskId task_id) {
  const MutexLock lock(mutex_);
  const auto commit = commits_.extract(task_id);
  return commit ? commit.mapped() : nullptr;
}

uint64_t Client::AddEndHook(EndHook hook) {
  MutexLock lock(mutex_);
  if (!end_cause_) return end_hooks_.emplace(++hook_count_, std::move(hook)).first->first;
  const std::string cause = *end_cause_;
  lock.unlock();
  hook(cause);
  return 0;
}

void Client::RemoveEndHook(uint64_t id) {
  decltype(end_hooks_)::node_type destroyed_unlocked;
  const MutexLock lock(mutex_);
  destroyed_unlocked = end_hooks_.extract(id);
}

void Client::End(const std::string& cause) {
  MutexLock lock(mutex_);
  if (end_cause_) return;
  end_cause_ = cause;
  auto hooks = std::exchange(end_hooks_, {});
  lock.unlock();

  // Hooks first, so that the client's groups report `cause` and not an interrupted op.
  for (auto& [id, hook] : hooks) hook(cause);
  tasks_->Close(ClientEndedError(cause));
}

absl::Status ClientEndedError(absl::string_view cause) {
  return absl::UnavailableError(absl::StrCat("this client has ended: ", cause, "; connect again"));
}

}  // namespace ferry::server
