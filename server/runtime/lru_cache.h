#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>

#include "absl/functional/function_ref.h"
#include "core/mutex.h"
#include "core/status.h"

namespace ferry::server {

// Remembers values by a hash of what they were made from: those that are in use, and the last few
// that were asked for. Any thread may use it. A T says how many bytes it takes with footprint().
template <typename T>
class LruCache {
 public:
  using Pointer = std::shared_ptr<const T>;

  // The very last value stays even if it is larger than `most_bytes`.
  LruCache(size_t most_count, int64_t most_bytes)
      : most_count_(most_count), most_bytes_(most_bytes) {}

  Pointer Find(uint64_t key) { return Keep(key, nullptr); }

  // `make` runs outside the lock.
  absl::StatusOr<Pointer> Get(uint64_t key, absl::FunctionRef<absl::StatusOr<T>()> make) {
    if (Pointer known = Find(key)) return known;
    FERRY_ASSIGN_OR_RETURN(T made, make());
    return Keep(key, std::make_shared<const T>(std::move(made)));
  }

 private:
  Pointer Keep(uint64_t key, Pointer value) {
    std::vector<Pointer> destroyed_unlocked;
    const MutexLock lock(mutex_);
    if (Pointer known = values_.contains(key) ? values_[key].lock() : nullptr) {
      value = std::move(known);
      if (std::erase(recent_, value) > 0) bytes_ -= value->footprint();
    } else if (value != nullptr) {
      if (values_.size() >= 2 * swept_size_) {
        std::erase_if(values_, [](const auto& entry) { return entry.second.expired(); });
        swept_size_ = values_.size();
      }
      values_[key] = value;
    } else {
      return nullptr;
    }
    bytes_ += recent_.emplace_back(value)->footprint();
    while (recent_.size() > most_count_ || (recent_.size() > 1 && bytes_ > most_bytes_)) {
      bytes_ -= destroyed_unlocked.emplace_back(std::move(recent_.front()))->footprint();
      recent_.pop_front();
    }
    return value;
  }

  const size_t most_count_;
  const int64_t most_bytes_;
  Mutex mutex_;
  std::map<uint64_t, std::weak_ptr<const T>> values_ ABSL_GUARDED_BY(mutex_);
  size_t swept_size_ ABSL_GUARDED_BY(mutex_) = 0;  // Of `values_`, after the last sweep.
  std::deque<Pointer> recent_ ABSL_GUARDED_BY(mutex_);
  int64_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;  // Of `recent_`.
};

}  // namespace ferry::server
