#pragma once

#include <memory>
#include <vector>

#include "core/mutex.h"
#include "server/device/device.h"

namespace ferry::server {

// An event that a client shares with the daemon. Any thread may use it.
class SharedEvent {
 public:
  SharedEvent(Device& device, std::unique_ptr<Event> event)
      : device_(device), event_(std::move(event)) {}

  Device& device() const { return device_; }
  const Event& event() const { return *event_; }

  // An op reserves the event with Promise(), may call MarkRecorded(), and then calls EndPromise().
  absl::Status Promise();
  void MarkRecorded() { Become(State::kRecorded); }
  void EndPromise() { Become(State::kIdle); }

  // Replies true once the event is recorded, or false if no pending op will record it.
  void AwaitRecording(Reply<bool> reply);

 private:
  enum class State { kIdle, kPromised, kRecorded };

  void Become(State state);

  Device& device_;
  const std::unique_ptr<Event> event_;

  Mutex mutex_;
  State state_ ABSL_GUARDED_BY(mutex_) = State::kIdle;
  Reply<bool> waiter_ ABSL_GUARDED_BY(mutex_);
};

// One client's events. Any thread may use it.
class EventTable {
 public:
  absl::StatusOr<uint64_t> Create(Device& device);
  absl::StatusOr<std::shared_ptr<SharedEvent>> Find(uint64_t id);

 private:
  Mutex mutex_;
  std::vector<std::shared_ptr<SharedEvent>> events_ ABSL_GUARDED_BY(mutex_);  // Ids count from 1.
};

}  // namespace ferry::server
