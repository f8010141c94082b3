#include "server/comm/ccl/gpu_turns.h"

#include <algorithm>

namespace ferry::server {

GpuTurns::Turn GpuTurns::TryTake(const Gpus& gpus) {
  std::stop_source at_once;
  at_once.request_stop();
  return Take(gpus, at_once.get_token());
}

GpuTurns::Turn GpuTurns::Take(const Gpus& gpus, const std::stop_token& stop) {
  MutexLock lock(mutex_);
  const auto place = line_.insert(line_.end(), gpus);
  const auto is_first = [&] {
    mutex_.AssertHeld();
    return std::none_of(line_.begin(), place, [&](const Gpus& earlier) {
      return std::ranges::find_first_of(earlier, gpus) != earlier.end();
    });
  };
  const bool taken = changed_.wait(lock, stop, is_first);
  lock.unlock();
  const Turn turn(this, [this, place](void*) {
    const MutexLock relock(mutex_);
    line_.erase(place);
    changed_.notify_all();
  });
  return taken ? turn : nullptr;
}

}  // namespace ferry::server
