#pragma once

#include <stop_token>

#include "server/memory/pool.h"
#include "server/runtime/waiting.h"

namespace ferry::server {

// Takes the page faults of new memory on all the kernel threads, and blocks until then.
inline absl::Status FaultInAndWait(const Storage& storage, const std::stop_token& stop) {
  FERRY_ASSIGN_OR_RETURN(const std::unique_ptr<Queue> queue, storage.device->NewQueue());
  const Outcome<absl::Status> prepared;
  queue->Launch(PrepareKernel{storage.data, storage.size, /*fault_in=*/true}, stop,
                prepared.Setter());
  return prepared.Await({});
}

}  // namespace ferry::server
