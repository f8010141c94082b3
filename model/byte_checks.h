// Internal: what a checkpoint's bytes show about whether its files belong together.
#pragma once

#include "model/stored_model.h"

namespace ferry {

absl::StatusOr<bool> HaveEqualBytes(const StoredModel& stored, StoredModel::Location a,
                                    StoredModel::Location b, int64_t size);

// A plan may read any replica. Those that differ show files that are out of order, or of different
// checkpoints.
absl::Status CheckReplicasAgree(const StoredModel& stored);

// Two ranks that have the same bytes for different weights show one rank's shard saved twice.
// Weights that repeat themselves, such as constants and cloned experts, show nothing.
absl::Status CheckRanksDiffer(const StoredModel& stored);

}  // namespace ferry
