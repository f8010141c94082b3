#include "core/os/spin.h"

#include <sched.h>

namespace ferry {

// Yielding to a busy thread costs that thread's whole time slice, whereas a sleeping thread is
// woken at once. So after a long yield, this thread stops spinning for a while.
bool Spin::Again() {
  constexpr std::chrono::milliseconds kLongYield(1);
  constexpr std::chrono::milliseconds kRest(5);
  thread_local Clock::time_point rest_until;

  const Clock::time_point before = Clock::now();
  if (before > end_ || before < rest_until) return false;
  sched_yield();
  if (const Clock::time_point after = Clock::now(); after - before > kLongYield) {
    rest_until = after + kRest;
  }
  return true;
}

}  // namespace ferry
