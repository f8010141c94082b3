#pragma once

#include <chrono>

namespace ferry {

// A short wait with no sleep, since waking a thread takes longer than a small op does.
class Spin {
 public:
  using Clock = std::chrono::steady_clock;

  // Yields the core, and returns whether to poll again. On false, the caller should sleep.
  bool Again();

  void Restart() { end_ = Clock::now() + kSpell; }

 private:
  static constexpr std::chrono::microseconds kSpell{200};

  Clock::time_point end_ = Clock::now() + kSpell;
};

}  // namespace ferry
