// GPU memory in an op that works only on the host.
#pragma once

#include <optional>

#include "server/comm/communicator.h"
#include "server/exec/client.h"

namespace ferry::server {

// Host memory that stands in for an op's blocks. It is taken when the op is accepted, so that a
// lack of it refuses the call, and does not end the group.
class HostStaging {
 public:
  // Points `buffers`, which are on `gpu`, at host memory. If `for_outputs` is given, the outputs'
  // are in that, back to back.
  static absl::StatusOr<HostStaging> Make(Client& client, Device& gpu, RankBuffers& buffers,
                                          std::shared_ptr<Storage> for_outputs = nullptr);

  // Has the op copy its inputs to the host first, and its outputs back once it has succeeded.
  void Surround(Op& op) &&;

 private:
  Device* gpu_ = nullptr;
  std::vector<std::shared_ptr<void>> memory_;
  CopyKernel inputs_;
  CopyKernel outputs_;
};

}  // namespace ferry::server
