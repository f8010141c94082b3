// Internal: the one copy that a trainer waits for.
#pragma once

#include "client/cpp/internal/weights/packed_state.h"

namespace ferry::internal {

// Requires entries in the order of their offsets. Returns whether it has also written the shard's
// checksums, as it does for host arrays and a sealable arena. If the shard is on a GPU, the copy
// may still be in the caller's stream.
absl::StatusOr<bool> FillShard(const PackedState& state, const Tensor& shard);

}  // namespace ferry::internal
