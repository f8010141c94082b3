// The benchmarks that need no daemon. Each prints a table of its own.
#pragma once

#include "client/cli/commands.h"

namespace ferry::cli {

absl::Status BenchPlan(const BenchOptions& options);
absl::Status BenchReshard(const BenchOptions& options);

}  // namespace ferry::cli
