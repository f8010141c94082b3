// For the collectives that only copy. Each byte reaches a node once, however many ranks want it.
#pragma once

#include "server/comm/host/host_round.h"

namespace ferry::server::host {

// Has `kernel` copy `from` to each local rank's output number `index`, `offset` bytes in, unless it
// lies there already.
inline void Spread(const HostRound& round, Block from, int index, CopyKernel& kernel,
                   int64_t offset = 0) {
  CopyKernel::Source source = {.from = from.data(), .size = std::ssize(from)};
  for (const RankBuffers& local : round.buffers) {
    if (local.outputs.empty()) continue;
    std::byte* const to = local.outputs[index].data() + offset;
    if (to != from.data()) source.to.push_back(to);
    if (round.collective.kind == Collective::Kind::kAllGatherShared) break;  // All have this one.
  }
  if (!source.to.empty()) kernel.sources.push_back(std::move(source));
}

// Runs kernels beside the transfers.
class Background {
 public:
  explicit Background(const HostRound& round) : round_(round) {}

  void Launch(Kernel kernel) { running_.push_back(round_.Launch(std::move(kernel))); }

  absl::Status Finish(absl::Status status) {
    for (std::future<absl::Status>& kernel : running_) status.Update(kernel.get());
    return status;
  }

 private:
  const HostRound& round_;
  std::vector<std::future<absl::Status>> running_;
};

}  // namespace ferry::server::host
