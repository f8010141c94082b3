#include "server/memory/budget.h"

#include "core/text.h"

namespace ferry::server {

absl::StatusOr<Budget::Charge> Budget::Reserve(int64_t bytes, Evict evict) {
  if (TryReserve(bytes)) return Charge(this, bytes);
  if (reclaim_ && bytes <= limit_) {
    do {
      reclaim_();
      if (TryReserve(bytes)) return Charge(this, bytes);
    } while (evict == Evict::kIfNeeded && evictor_.evict_one &&
             bytes <= limit_ - reserved_ + evictor_.evictable_bytes() && evictor_.evict_one());
  }
  return absl::ResourceExhaustedError(
      absl::StrFormat("no room for %s in %s, where %s of %s is taken; %s", FormatSize(bytes), name_,
                      FormatSize(reserved_), FormatSize(limit_), remedy_));
}

bool Budget::TryReserve(int64_t bytes) {
  for (int64_t reserved = reserved_; bytes <= limit_ - reserved;) {
    if (reserved_.compare_exchange_weak(reserved, reserved + bytes)) return true;
  }
  return false;
}

}  // namespace ferry::server
