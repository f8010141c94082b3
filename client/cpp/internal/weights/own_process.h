// Internal: what /proc says of this process, and of how torchrun started it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/time/time.h"

namespace ferry::internal {

struct Process {
  uint64_t id = 0;     // Unlike a pid, it does not come again, on any host.
  absl::Duration age;  // Since its fork, to within a clock tick.
};

// Nullopt without /proc.
std::optional<Process> OwnProcess();

// The process that torchrun's agent started: this one, or a script that has run it.
struct TorchrunWorker {
  bool HasLostItsAgent() const;

  absl::Duration age;
  std::string parent_pid;  // Empty if nothing shows that an agent started it.
};

// Nullopt without /proc, and unless torchrun has started the job with several agents.
std::optional<TorchrunWorker> OwnTorchrunWorker();

}  // namespace ferry::internal
