#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <stop_token>
#include <vector>

#include "absl/types/span.h"
#include "core/collective.h"
#include "core/status.h"
#include "server/device/device.h"

namespace ferry::server {

using Block = absl::Span<std::byte>;

// One rank's memory for one collective. A side has one block, or one for each rank:
//
//                                 inputs                outputs
//   all_gather, and shared        one                   by source rank
//   reduce_scatter                by destination rank   one
//   gather, scatter, all_to_all   by destination rank   by source rank; empty where nothing goes
//   all_reduce, reduce            one                   the same one, if this rank gets the result
//   broadcast                     one, on the root      one, on the other ranks
struct RankBuffers {
  bool is_being_staged() const { return staged_bytes != nullptr; }

  std::vector<Block> inputs;
  std::vector<Block> outputs;
  // For all_reduce, if the client is still writing the input: how far it has got.
  int64_t* staged_bytes = nullptr;

  // For a backend that works on GPUs: where the blocks are.
  DeviceId device;
  // Optional. The backend records `event` after the collective, and then calls `on_recorded`.
  const Event* event = nullptr;
  std::function<void()> on_recorded;
};

// A backend: moves the bytes of collectives for all of a group's ranks on this node. The group has
// checked and agreed on each, and starts them one at a time, in the same order on all nodes.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // `buffers` are by local rank. It may block only if the group spans several nodes, or an input is
  // being staged. When `done` runs, the buffers are no longer touched; after an error their
  // contents are unspecified. `stop` is requested when the epoch is aborted. A Mismatch must come
  // on all nodes, before any output changes, and fails only this collective. After any other error,
  // `done` destroys the communicator.
  virtual void Start(const Collective& collective, uint64_t sequence,
                     std::vector<RankBuffers> buffers, std::stop_token stop, Done done) = 0;
};

}  // namespace ferry::server
