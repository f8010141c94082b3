#pragma once

#include <stop_token>

#include "server/memory/pool.h"
#include "server/runtime/waiting.h"

namespace ferry::server {

// Blocks until the kernel has ended.
inline absl::Status RunAndWait(Device& device, Kernel kernel, const std::stop_token& stop) {
  FERRY_ASSIGN_OR_RETURN(const std::unique_ptr<Queue> queue, device.NewQueue());
  const Future<absl::Status> ended;
  queue->Launch(std::move(kernel), stop, ended.Setter());
  return ended.Await({});
}

// Takes the page faults of new memory on all the kernel threads, and blocks until then.
inline absl::Status FaultInAndWait(const Storage& storage, const std::stop_token& stop) {
  // A sealable arena is the storage's alone, and has a trailer.
  const int64_t size =
      storage.protection == Protection::kSealable ? storage.arena_size : storage.size;
  return RunAndWait(*storage.device, PrepareKernel{storage.data, size, /*fault_in=*/true}, stop);
}

}  // namespace ferry::server
