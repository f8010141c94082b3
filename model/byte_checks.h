// Internal: what a checkpoint's bytes show about whether its files belong together.
#pragma once

#include "model/stored_model.h"

namespace ferry {

absl::StatusOr<bool> HaveEqualBytes(const StoredModel& stored, StoredModel::Location a,
                                    StoredModel::Location b, int64_t size);

// Fails if replicas differ, since a plan may read any of them. That means files that are out of
// order, or from different checkpoints.
absl::Status CheckReplicasAgree(const StoredModel& stored);

// Fails if two ranks have the same bytes for different weights: one shard was saved twice. Skips
// weights that repeat themselves, such as constants and cloned experts.
absl::Status CheckRanksDiffer(const StoredModel& stored);

}  // namespace ferry
