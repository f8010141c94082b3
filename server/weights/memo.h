#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>

#include "absl/functional/function_ref.h"
#include "core/status.h"

namespace ferry::server {

// Remembers values by a hash of what they were made from: those that are in use, and the last few
// that were asked for. Any thread may use it.
template <typename T>
class Memo {
 public:
  using Pointer = std::shared_ptr<const T>;

  explicit Memo(size_t recent_count) : recent_count_(recent_count) {}

  Pointer Find(uint64_t key) { return Keep(key, nullptr); }

  // `make` runs outside the lock.
  absl::StatusOr<Pointer> Get(uint64_t key, absl::FunctionRef<absl::StatusOr<T>()> make) {
    if (Pointer known = Find(key)) return known;
    FERRY_ASSIGN_OR_RETURN(T made, make());
    return Keep(key, std::make_shared<const T>(std::move(made)));
  }

 private:
  Pointer Keep(uint64_t key, Pointer value) {
    Pointer destroyed_unlocked;
    const std::lock_guard lock(mutex_);
    if (Pointer known = values_.contains(key) ? values_[key].lock() : nullptr) {
      std::erase(recent_, value = std::move(known));
    } else if (value != nullptr) {
      std::erase_if(values_, [](const auto& entry) { return entry.second.expired(); });
      values_[key] = value;
    } else {
      return nullptr;
    }
    recent_.push_back(value);
    if (recent_.size() > recent_count_) {
      destroyed_unlocked = std::move(recent_.front());
      recent_.pop_front();
    }
    return value;
  }

  const size_t recent_count_;
  std::mutex mutex_;
  std::map<uint64_t, std::weak_ptr<const T>> values_;
  std::deque<Pointer> recent_;
};

}  // namespace ferry::server
