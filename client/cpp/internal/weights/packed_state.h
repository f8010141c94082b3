// Internal: the tensors of a state dict, sorted by who can copy them.
#pragma once

#include <deque>
#include <map>
#include <vector>

#include "client/cpp/client.h"
#include "client/cpp/internal/staging/stager.h"
#include "client/cpp/internal/weights/host_copy.h"

namespace ferry::internal {

// Each tensor has a place among the bytes of a shard or a cached copy.
class PackedState {
 public:
  enum class Use { kPublish, kFetch };

  // The client, the stager and the operands must outlive this.
  PackedState(const Client& client, Stager& stager, Use use, size_t count)
      : client_(client), stager_(stager), use_(use) {
    entries_.reserve(count);
  }

  // Checks the operand, and waits for earlier ops on it. Only a publish may give another dtype.
  absl::Status Add(const Operand& operand, int64_t offset, DType dtype);

  struct Entry {
    PackedArray packed;  // Its array is null if only the daemon can reach the bytes.
    const Operand* operand = nullptr;
  };
  // In the order in which they were added, less the empty ones.
  const std::vector<Entry>& entries() const { return entries_; }
  // The arrays that this process can reach, by their GPU, or none for the host.
  std::map<std::optional<int>, std::vector<PackedArray>> ArraysByDevice() const;

  const Client& client() const { return client_; }
  Gpus& gpus() const { return stager_.connection()->gpus(); }

  // Maps the bytes of a shard or a cached copy. Requires a local daemon.
  static absl::StatusOr<Pinned> Pin(const Tensor& bytes);
  // Between the entry and its place in `bytes`, as any op would copy.
  absl::Status CopyByDaemon(const Entry& entry, const Tensor& bytes) const;

 private:
  absl::StatusOr<const Array*> Reach(const Operand& operand);

  const Client& client_;
  Stager& stager_;
  const Use use_;
  std::vector<Entry> entries_;
  std::deque<Array> mapped_tensors_;
};

}  // namespace ferry::internal
