#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <utility>

#include "core/mutex.h"
#include "server/memory/memory_manager.h"

namespace ferry::server {

// The read-only memory that one group's ranks on this node share. Any thread may use it.
class SharedResults {
 public:
  explicit SharedResults(MemoryManager& memory) : memory_(memory) {}

  // Ranks that ask for the same size in one collective get the same storage. If sizes differ, the
  // agreement fails before any storage is used.
  absl::StatusOr<std::shared_ptr<Storage>> Take(uint64_t sequence, int64_t bytes);

  // Drops the entries of collectives up to and including `sequence`.
  void Forget(uint64_t sequence);

  // Stops pooling. The results stay for as long as they are held.
  void Close();

 private:
  MemoryManager& memory_;

  Mutex mutex_;
  std::shared_ptr<Pool> pool_ ABSL_GUARDED_BY(mutex_);  // Made on first use.
  std::map<std::pair<uint64_t, int64_t>, std::weak_ptr<Storage>> taken_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ferry::server
