#pragma once

#include <algorithm>
#include <cstdint>

namespace ferry::server {

// What to add to another host's clock, which read `theirs` between our `asked` and `answered`.
// Clocks that may be right are left alone, since NTP does better than one round trip.
inline int64_t ClockShift(int64_t asked, int64_t theirs, int64_t answered) {
  if (asked <= theirs && theirs <= answered) return 0;
  return asked - std::max<int64_t>(theirs, 0);  // The reply is large, so it took most of the time.
}

}  // namespace ferry::server
