#pragma once

#include "client/cli/commands.h"

namespace ferry::cli {

bool IsCollectiveBench(absl::string_view name);

// Runs the chosen collectives on every node of the daemon's cluster, and prints nccl-tests'
// columns.
absl::Status BenchCollectives(const ConnectOptions& connect, const BenchOptions& options);

}  // namespace ferry::cli
