// Lets an op that works only on host memory take GPU tensors.
#pragma once

#include "server/comm/communicator.h"
#include "server/exec/client.h"

namespace ferry::server {

// Host copies of an op's blocks. They are allocated when the op is accepted, so that running out of
// memory refuses the call instead of ending the group.
class HostStaging {
 public:
  // Redirects `buffers` from `gpu` to host memory. If `for_outputs` is given, the outputs are
  // packed into that storage.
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
