// Internal: maps a local daemon's arenas into this process.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "core/status.h"
#include "core/unique_fd.h"
#include "proto/clients.pb.h"

namespace ferry::internal {

// Keeps arenas mapped for as long as the daemon pools them, so that a recycled tensor costs no page
// faults. Safe to use from several threads.
class ArenaMapper {
 public:
  // Also has the daemon watch this process.
  static absl::StatusOr<std::unique_ptr<ArenaMapper>> Attach(const std::string& socket_path,
                                                             const std::string& client_secret);

  // The pinned bytes. The pointer keeps their arena mapped.
  absl::StatusOr<std::shared_ptr<std::byte>> Map(const v1::PinResponse& pin);

  // Holds a tensor's pin between uses, which saves a round trip each time. The cache is here and
  // not in the tensor, so that Close() can empty it.
  void Retain(uint64_t tensor_id, std::shared_ptr<void> pin);
  void Release(uint64_t tensor_id);

  // Unmaps what no one is viewing.
  void Close();

 private:
  explicit ArenaMapper(UniqueFd socket) : socket_(std::move(socket)) {}

  absl::StatusOr<UniqueFd> Request(const v1::DescriptorRequest& request, int fd);
  absl::StatusOr<std::shared_ptr<std::byte>> MapArena(uint64_t id, int64_t size);

  std::mutex mutex_;
  UniqueFd socket_;
  std::map<uint64_t, std::shared_ptr<std::byte>> arenas_;
  std::map<uint64_t, std::shared_ptr<void>> retained_;
};

}  // namespace ferry::internal
