#pragma once

#include <memory>
#include <stop_token>
#include <vector>

#include "absl/functional/function_ref.h"
#include "server/comm/ccl/ccl_backends.h"
#include "server/comm/ccl/ccl_rank.h"

namespace ferry::server {

// A group's ranks on this node, each with a communicator on a GPU of its own. They succeed or fail
// together. Use it from one thread at a time.
class CclTeam {
 public:
  // By local rank.
  CclTeam(CclBackends& backends, const std::shared_ptr<const CclLibrary>& library,
          const std::vector<CudaDevice*>& devices);

  // Releases the communicators in the background, when their GPUs' turn comes.
  ~CclTeam();

  bool Has(const std::vector<CudaDevice*>& devices) const;

  // Starts something on each rank, and blocks until all have ended. The caller holds the turn.
  // After an error the GPUs have stopped, or count as failed, and the team is of no more use.
  using Step = absl::FunctionRef<void(CclRank&, size_t index, std::stop_token, Done)>;
  absl::Status Run(Step step, const std::stop_token& stop);

 private:
  CclBackends& backends_;
  std::vector<std::shared_ptr<CclRank>> ranks_;
};

}  // namespace ferry::server
