#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <stop_token>
#include <vector>

#include "absl/time/time.h"
#include "core/status.h"
#include "server/device/device.h"
#include "server/memory/tensor.h"
#include "server/telemetry/op_label.h"

namespace ferry::server {

// A client's ops on one stream run one at a time, in the order accepted. Any other value names the
// communication stream of one group.
enum class StreamId : uint64_t {
  kCompute = 0,
  kNone = ~uint64_t{0},  // Ordered only by the bytes that it touches.
};

// Launches a kernel for a running op. The kernel stops early if the op is interrupted.
using Launcher = std::function<void(Device&, Kernel, Done)>;

inline constexpr absl::Duration kDefaultTimeout = absl::Seconds(600);

// A request that has been checked, and that only waits for its turn.
struct Op {
  StreamId stream = StreamId::kCompute;
  absl::Duration timeout = kDefaultTimeout;

  // These tensors order the op among the client's others, and keep its memory alive. `start` should
  // capture only views: a second reference could outlast the reply and hold memory that the client
  // believes to be free.
  std::vector<Tensor> reads;
  std::vector<Tensor> writes;

  // Whatever else must live until the op has finished.
  std::vector<std::shared_ptr<void>> held;

  // Must not block. It calls `Done` once it has stopped touching its tensors.
  absl::AnyInvocable<void(const Launcher&, Done)> start;

  // Optional. Told, at most once, of a cancellation or a missed deadline, started or not. The
  // reason becomes the task's error, unless the op has more to say about a missed deadline.
  absl::AnyInvocable<void(const absl::Status& reason)> interrupt;

  // Optional. Runs once with the outcome, started or not, before anyone else learns of it.
  absl::AnyInvocable<void(const absl::Status& outcome)> finish;

  OpLabel label;
};

// Ready-made values for Op::start.
inline void DoNothing(const Launcher&, Done done) { done(absl::OkStatus()); }

inline auto RunKernel(Device& device, Kernel kernel) {
  return [&device, kernel = std::move(kernel)](const Launcher& launch, Done done) mutable {
    launch(device, std::move(kernel), std::move(done));
  };
}

// Each makes a kernel one more step of the op. A step runs only if those before it have succeeded.
void RunFirst(Device& device, Kernel kernel, Op& op);
void RunLast(Device& device, Kernel kernel, Op& op);

}  // namespace ferry::server
