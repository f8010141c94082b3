// Internal: which job this process belongs to, by the variables that its launcher has set.
#pragma once

#include <functional>
#include <string>

#include "client/cpp/weights.h"

namespace ferry::internal {

// A variable's value, or "" if it is not set.
using Variables = std::function<std::string(const char* name)>;

// Names the job of the innermost launcher: torchrun, an MPI launcher, or Slurm's srun. The name is
// empty if that launcher gives none, or if it cannot have started all `rank_count` ranks. `host`
// identifies the network namespace, since each has its own loopback addresses.
LaunchId LaunchFrom(const Variables& variables, const std::string& host, int rank_count);

// LaunchFrom() with this process's environment.
LaunchId OwnLaunch(int rank_count);
std::string OwnVariable(const char* name);

}  // namespace ferry::internal
