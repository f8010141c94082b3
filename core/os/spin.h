#pragma once

#include <chrono>

namespace ferry {

// A short wait with no sleep, since waking a thread takes longer than a small op does.
class Spin {
 public:
  using Clock = std::chrono::steady_clock;

  // Offers the core to other threads, and says whether to look again. If not, sleep.
  bool Again();

  void Restart() { end_ = Clock::now() + kSpell; }

 private:
  static constexpr std::chrono::microseconds kSpell{200};

  Clock::time_point end_ = Clock::now() + kSpell;
};

}  // namespace ferry
