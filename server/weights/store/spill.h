// A reader may be slower than the trainer, on a node with room for no more than `keep` + 1
// versions. Its shards then move to files, so that the trainer gets the memory and the reader ends.
#pragma once

#include <string>

#include "server/weights/common/held_shard.h"

namespace ferry::server {

// Returns the same shard in a file of `folder` that has no name, and goes with the result. Blocks.
absl::StatusOr<std::shared_ptr<HeldShard>> Spill(const HeldShard& shard, const std::string& folder,
                                                 Budget& budget, const std::stop_token& stop);

}  // namespace ferry::server
