#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "core/mutex.h"

namespace ferry::server {

// Counts the bytes that this daemon sends to each other one. Any thread may use it.
class TrafficMeter {
 public:
  enum class Purpose { kGroups, kWeights };
  using Key = std::pair<std::string, Purpose>;  // With the node's name.

  // The counter lives as long as the meter. Past kMostCounters, new names share "other".
  std::atomic<int64_t>& Counter(const std::string& node_name, Purpose purpose) {
    constexpr size_t kMostCounters = 8192;
    const MutexLock lock(mutex_);
    const bool has_room = counters_.size() < kMostCounters;
    return counters_[{has_room || counters_.contains({node_name, purpose}) ? node_name : "other",
                      purpose}];
  }

  std::map<Key, int64_t> Read() {
    const MutexLock lock(mutex_);
    return {counters_.begin(), counters_.end()};
  }

 private:
  Mutex mutex_;
  std::map<Key, std::atomic<int64_t>> counters_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ferry::server
