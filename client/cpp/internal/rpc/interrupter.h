// Internal: waits that the program can end, as on Ctrl-C.
#pragma once

#include <algorithm>
#include <functional>
#include <future>

#include "absl/time/time.h"
#include "core/status.h"

namespace ferry::internal {

struct Interrupter {
  static constexpr absl::Duration kPeriod = absl::Milliseconds(50);

  // Cancelled if the wait should end.
  absl::Status Check() const {
    return interrupted && interrupted() ? absl::CancelledError("the wait was interrupted")
                                        : absl::OkStatus();
  }

  // Whether the future became ready in time.
  template <typename Future>
  absl::StatusOr<bool> Await(const Future& future,
                             absl::Duration timeout = absl::InfiniteDuration()) const {
    for (;; timeout -= kPeriod) {
      const auto spell =
          absl::ToChronoNanoseconds(std::clamp(timeout, absl::ZeroDuration(), kPeriod));
      if (future.wait_for(spell) == std::future_status::ready) return true;
      if (timeout <= kPeriod) return false;
      FERRY_RETURN_IF_ERROR(Check());
    }
  }

  std::function<bool()> interrupted;
};

}  // namespace ferry::internal
