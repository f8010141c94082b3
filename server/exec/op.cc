#include "server/exec/op.h"

namespace ferry::server {
namespace {

using Start = decltype(Op::start);

Start InTurn(Start first, Start second) {
  return [first = std::move(first), second = std::move(second)](const Launcher& launch,
                                                                Done done) mutable {
    first(launch, [launch, second = std::move(second),
                   done = std::move(done)](const absl::Status& outcome) mutable {
      outcome.ok() ? second(launch, std::move(done)) : done(outcome);
    });
  };
}

}  // namespace

void RunFirst(Device& device, Kernel kernel, Op& op) {
  op.start = InTurn(RunKernel(device, std::move(kernel)), std::move(op.start));
}

void RunLast(Device& device, Kernel kernel, Op& op) {
  op.start = InTurn(std::move(op.start), RunKernel(device, std::move(kernel)));
}

}  // namespace ferry::server
