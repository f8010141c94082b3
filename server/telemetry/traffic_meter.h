#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <utility>

namespace ferry::server {

// Counts the bytes that this daemon sends to each other one. Any thread may use it.
class TrafficMeter {
 public:
  enum class Purpose { kGroups, kWeights };
  using Key = std::pair<std::string, Purpose>;  // With the node's name.

  // It lives as long as the meter. Where names keep changing, the late ones share "other".
  std::atomic<int64_t>& Counter(const std::string& node_name, Purpose purpose) {
    constexpr size_t kMostCounters = 8192;
    const std::lock_guard lock(mutex_);
    const bool has_room = counters_.size() < kMostCounters;
    return counters_[{has_room || counters_.contains({node_name, purpose}) ? node_name : "other",
                      purpose}];
  }

  std::map<Key, int64_t> Read() {
    const std::lock_guard lock(mutex_);
    return {counters_.begin(), counters_.end()};
  }

 private:
  std::mutex mutex_;
  std::map<Key, std::atomic<int64_t>> counters_;
};

}  // namespace ferry::server
