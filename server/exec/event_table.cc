#include "server/exec/event_table.h"

#include "core/limits.h"

namespace ferry::server {

absl::Status SharedEvent::Promise() {
  const MutexLock lock(mutex_);
  if (state_ != State::kIdle) {
    return InvalidArgument("an unfinished op will record that event; give another event");
  }
  state_ = State::kPromised;
  return absl::OkStatus();
}

void SharedEvent::Become(State state) {
  MutexLock lock(mutex_);
  if (state_ == State::kIdle) return;  // The op has ended already.
  state_ = state;
  Reply<bool> waiter = std::exchange(waiter_, nullptr);
  lock.unlock();
  if (waiter) waiter(state == State::kRecorded);
}

void SharedEvent::AwaitRecording(Reply<bool> reply) {
  MutexLock lock(mutex_);
  const State state = state_;
  if (state == State::kPromised && !waiter_) {
    waiter_ = std::move(reply);
    return;
  }
  lock.unlock();
  if (state != State::kPromised) return reply(state == State::kRecorded);
  reply(InvalidArgument("another call is waiting for that event; use its answer"));
}

absl::StatusOr<uint64_t> EventTable::Create(Device& device) {
  const MutexLock lock(mutex_);
  if (events_.size() >= kMaxEvents) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "this client has reached the limit of %d events; wait for some of its ops on GPUs",
        kMaxEvents));
  }
  FERRY_ASSIGN_OR_RETURN(std::unique_ptr<Event> event, device.NewEvent());
  events_.push_back(std::make_shared<SharedEvent>(device, std::move(event)));
  return events_.size();
}

absl::StatusOr<std::shared_ptr<SharedEvent>> EventTable::Find(uint64_t id) {
  const MutexLock lock(mutex_);
  if (id >= 1 && id <= events_.size()) return events_[id - 1];
  return absl::NotFoundError(
      absl::StrFormat("this client has no event %d; give an id from CreateEvent", id));
}

}  // namespace ferry::server
