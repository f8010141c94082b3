// Internal: runs a transfer plan from files to files.
#pragma once

#include <vector>

#include "model/rank_file.h"
#include "model/reshard.h"
#include "model/stored_model.h"
#include "plan/transfer.h"

namespace ferry {

// Writes every byte of the target's buffers, with zeros for padding. Each of a few threads holds
// two chunks of 2 MiB, and maps at most one tensor.
absl::Status WriteShards(const StoredModel& source, const Layout& target, const TransferPlan& plan,
                         const std::vector<RankFile>& files, const ReshardProgress& progress);

}  // namespace ferry
