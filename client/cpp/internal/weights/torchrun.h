// Internal: the worker that one of several torchrun agents has started, which is this process or a
// script that has run it. A job that is launched again may have all the same variables, so these
// are the facts that keep a worker of the old job out of the new one.
#pragma once

#include <cstdint>
#include <string>

#include "absl/time/time.h"
#include "core/status.h"

namespace ferry::internal {

// Since it started, or at least since it loaded this library. Zero without /proc.
absl::Duration AgeOfOwnProcess();

// Any thread may use it.
class TorchrunWorker {
 public:
  // Null without /proc, and unless the variables are torchrun's for several agents.
  static const TorchrunWorker* Own();

  absl::Duration Age() const;

  // Whether the agent has ended, or has stopped the worker and missed this process.
  bool IsOrphaned() const;

  // Mismatch if the agent has ended, or the store that the agent was connected to. Once it has
  // passed it always does, since the process has its run by then.
  absl::Status CheckNotOrphaned(int rank) const;

  // The random name that the first worker to ask gives to the agents' TCPStore. Empty if they share
  // none. The first call blocks.
  absl::StatusOr<std::string> NameOfStore() const;

 private:
  TorchrunWorker(std::string pid, int64_t start_ticks, std::string agent_pid)
      : pid_(std::move(pid)), start_ticks_(start_ticks), agent_pid_(std::move(agent_pid)) {}

  static const TorchrunWorker* Find();

  const std::string pid_;
  const int64_t start_ticks_;
  const std::string agent_pid_;  // Its parent at the first publish. Empty if no agent started it.
};

}  // namespace ferry::internal
