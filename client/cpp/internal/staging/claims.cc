#include "client/cpp/internal/staging/claims.h"

#include <algorithm>
#include <vector>

namespace ferry::internal {

Claims::Id Claims::Add(const Array& array, std::shared_future<void> released) {
  Claim claim = {array, ExtentOf(array), std::move(released)};
  const MutexLock lock(mutex_);
  return claims_.insert(claims_.end(), std::move(claim));
}

void Claims::Remove(Id id) {
  std::list<Claim> removed;  // An array's owner must not be dropped under the lock.
  const MutexLock lock(mutex_);
  removed.splice(removed.end(), claims_, id);
}

absl::Status Claims::Await(const Array& array, const Interrupter& interrupter,
                           absl::Duration timeout) {
  const Extent extent = ExtentOf(array);
  std::vector<Claim> nearby;
  {
    const MutexLock lock(mutex_);
    std::ranges::copy_if(claims_, std::back_inserter(nearby),
                         [&](const Claim& claim) { return claim.extent.Overlaps(extent); });
  }
  for (const Claim& claim : nearby) {
    if (!Overlap(claim.array, array)) continue;
    FERRY_ASSIGN_OR_RETURN(const bool released, interrupter.Await(claim.released, timeout));
    if (released) continue;
    return absl::DeadlineExceededError(absl::StrFormat(
        "after %s, an earlier call is still to write to %s; wait for that call first",
        absl::FormatDuration(timeout), array.ToString()));
  }
  return absl::OkStatus();
}

}  // namespace ferry::internal
