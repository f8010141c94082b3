// Internal: copy-on-write mappings of read-only memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>

#include "absl/functional/function_ref.h"
#include "core/status.h"

namespace ferry::internal {

// Mapping a large result's pages takes longer than the daemon took to write them, and in a loop the
// same memory comes back. So the last few mappings are kept for a moment after they have been
// dropped. For one thread at a time, though any may drop a mapping.
class SealedViews {
 public:
  using Bytes = std::shared_ptr<std::byte>;
  struct Range {
    bool operator==(const Range&) const = default;

    uint64_t arena_id;
    int64_t offset;
    int64_t size;
  };

  ~SealedViews() { Keep(0); }

  // A mapping that no one else has, and with nothing that was written to it before.
  absl::StatusOr<Bytes> Map(const Range& range,
                            absl::FunctionRef<absl::StatusOr<Bytes>()> map_anew);

  // Lets go of all but the newest `count`.
  void Keep(size_t count);

 private:
  struct View;

  std::deque<std::weak_ptr<View>> views_;
};

}  // namespace ferry::internal
