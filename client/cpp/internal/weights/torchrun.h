// Internal: the torchrun worker that this process belongs to (itself, or a script that ran it), in
// a job with several agents. A relaunched job may have identical environment variables, so these
// facts are what keeps a worker of the old job from publishing into the new one.
#pragma once

#include <cstdint>
#include <string>

#include "absl/time/time.h"
#include "core/status.h"

namespace ferry::internal {

// The time since this process started, or at least since it loaded this library. 0 without /proc.
absl::Duration AgeOfOwnProcess();

// Any thread may use it.
class TorchrunWorker {
 public:
  // Null without /proc, and unless the variables are torchrun's for several agents.
  static const TorchrunWorker* Own();

  absl::Duration Age() const;

  // Whether the agent has exited, or has stopped the worker but left this process running.
  bool IsOrphaned() const;

  // Mismatch if the agent has exited, or has lost its store. After one success it always succeeds,
  // since the process belongs to a run by then.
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
  const std::string agent_pid_;  // The worker's parent at the first publish. Empty if no agent.
};

}  // namespace ferry::internal
