// Internal: maps a local daemon's arenas into this process.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <string>

#include "client/cpp/internal/memory/kept_arena.h"
#include "client/cpp/internal/memory/sealed_views.h"
#include "core/mutex.h"
#include "core/os/unique_fd.h"
#include "core/status.h"
#include "kernels/cuda/gpu.h"
#include "proto/clients.pb.h"

namespace ferry::internal {

class Handle;

// A tensor's bytes in this process.
struct Pinned {
  std::shared_ptr<std::byte> data;  // Keeps the bytes mapped, and from being reused.
  int64_t size = 0;
  std::weak_ptr<Handle> handle;
  cuda::Gpu* gpu = nullptr;         // Null on the host.
  std::shared_ptr<KeptArena> kept;  // Set if the bytes are in a KeptArena.
};

// Keeps arenas mapped for as long as the daemon pools them, so that a recycled tensor costs no page
// faults. Safe to use from several threads.
class ArenaMapper {
 public:
  // Also has the daemon watch this process.
  static absl::StatusOr<std::unique_ptr<ArenaMapper>> Attach(const std::string& socket_path,
                                                             const std::string& client_secret);

  // The pinned bytes. The pointer keeps them mapped. Read-only ones get a copy-on-write
  // mapping of their own each time, since not every library heeds a read-only flag.
  absl::StatusOr<std::shared_ptr<std::byte>> Map(const v1::PinResponse& pin);

  // The pin's whole arena, which stays mapped until Forget(). `on_mapped` is called if it is new.
  absl::StatusOr<std::shared_ptr<KeptArena>> Keep(const v1::PinResponse& pin,
                                                  absl::FunctionRef<void()> on_mapped);
  // Does not block.
  void Forget(uint64_t arena_id);

  // As Map(), on a GPU. No stream may still use the bytes when the pointer is dropped.
  absl::StatusOr<std::shared_ptr<std::byte>> MapOnGpu(const v1::PinResponse& pin, cuda::Gpu& gpu);

  // Holds a tensor's pin between uses, which saves a round trip each time. The cache is here and
  // not in the tensor, so that Close() can empty it.
  void Retain(std::shared_ptr<const Pinned> pinned);
  void Release(const Pinned& pinned);

  // The retained tensor that has the byte at this address, or null.
  std::shared_ptr<const Pinned> Find(uintptr_t address);

  // Unmaps what no one is viewing.
  void Close();

 private:
  explicit ArenaMapper(UniqueFd socket) : socket_(std::move(socket)) {}

  absl::StatusOr<UniqueFd> RequestArena(uint64_t arena_id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ForgetDropped(const v1::PinResponse& pin) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<std::shared_ptr<std::byte>> MapRange(uint64_t arena_id, int64_t offset,
                                                      int64_t size, int flags)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Mutex mutex_;
  UniqueFd socket_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, std::shared_ptr<std::byte>> arenas_ ABSL_GUARDED_BY(mutex_);
  SealedViews sealed_views_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, std::shared_ptr<KeptArena>> kept_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, std::weak_ptr<cuda::Memory>> gpu_arenas_ ABSL_GUARDED_BY(mutex_);
  // By the address just past the pinned bytes.
  std::map<uintptr_t, std::shared_ptr<const Pinned>> retained_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ferry::internal
