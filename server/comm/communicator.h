#pragma once

#include <cstddef>
#include <cstdint>
#include <stop_token>
#include <vector>

#include "core/collective.h"
#include "core/status.h"

namespace ferry::server {

// One rank's memory for one collective.
struct RankBuffers {
  const std::byte* input = nullptr;
  std::vector<std::byte*> outputs;  // By the rank whose input goes there.
};

// A backend: moves the bytes of collectives for all of a group's ranks on this node. The group has
// checked and agreed on each, and starts them one at a time, in the same order on all nodes.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // `buffers` are by local rank. It may block only if the group spans several nodes. When `done`
  // runs, the buffers are no longer touched; after an error their contents are unspecified. `stop`
  // is requested when the epoch is aborted. After an error, `done` destroys the communicator.
  virtual void Start(const Collective& collective, uint64_t sequence,
                     std::vector<RankBuffers> buffers, std::stop_token stop, Done done) = 0;
};

}  // namespace ferry::server
