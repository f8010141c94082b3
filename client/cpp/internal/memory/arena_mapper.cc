#include "client/cpp/internal/memory/arena_mapper.h"

#include <sys/mman.h>
#include <unistd.h>

#include "client/cpp/internal/memory/deferred_free.h"
#include "client/cpp/internal/rpc/descriptor_socket.h"
#include "core/os/pages.h"
#include "core/text.h"

namespace ferry::internal {
namespace {

uintptr_t EndOf(const Pinned& pinned) {
  return reinterpret_cast<uintptr_t>(pinned.data.get()) + pinned.size;
}

}  // namespace

absl::StatusOr<std::unique_ptr<ArenaMapper>> ArenaMapper::Attach(const std::string& socket_path,
                                                                 const std::string& client_secret) {
  FERRY_ASSIGN_OR_RETURN(UniqueFd socket, ConnectToDescriptorSocket(socket_path));
  FERRY_RETURN_IF_ERROR(AttachProcess(socket, client_secret));
  return std::unique_ptr<ArenaMapper>(new ArenaMapper(std::move(socket)));
}

absl::StatusOr<std::shared_ptr<std::byte>> ArenaMapper::Map(const v1::PinResponse& pin) {
  MutexLock lock(mutex_);
  ForgetDropped(pin);
  if (pin.size_bytes() == 0) return nullptr;
  if (pin.read_only()) {
    const SealedViews::Range range = {pin.arena_id(), pin.offset_bytes(), pin.size_bytes()};
    return sealed_views_.Map(range, [&] {
      mutex_.AssertHeld();
      return MapRange(range.arena_id, range.offset, range.size, MAP_PRIVATE);
    });
  }
  const bool is_new = !arenas_.contains(pin.arena_id());
  if (is_new) {
    FERRY_ASSIGN_OR_RETURN(auto arena,
                           MapRange(pin.arena_id(), 0, pin.arena_size_bytes(), MAP_SHARED));
    arenas_[pin.arena_id()] = std::move(arena);
  }
  const std::shared_ptr<std::byte>& arena = arenas_[pin.arena_id()];
  std::shared_ptr<std::byte> bytes(arena, arena.get() + pin.offset_bytes());
  lock.unlock();
  if (is_new) FaultIn(bytes.get(), pin.size_bytes());
  return bytes;
}

absl::StatusOr<std::shared_ptr<KeptArena>> ArenaMapper::Keep(const v1::PinResponse& pin,
                                                             absl::FunctionRef<void()> on_mapped) {
  MutexLock lock(mutex_);
  ForgetDropped(pin);
  if (const auto kept = kept_.find(pin.arena_id()); kept != kept_.end()) return kept->second;
  FERRY_ASSIGN_OR_RETURN(const UniqueFd fd, RequestArena(pin.arena_id()));
  FERRY_ASSIGN_OR_RETURN(std::shared_ptr<KeptArena> arena,
                         KeptArena::Map(fd, pin.arena_size_bytes(), !pin.read_only()));
  kept_[pin.arena_id()] = arena;
  lock.unlock();
  on_mapped();
  return arena;
}

void ArenaMapper::Forget(uint64_t arena_id) {
  const MutexLock lock(mutex_);
  if (auto kept = kept_.extract(arena_id)) DropSoon(std::move(kept.mapped()));
}

absl::StatusOr<std::shared_ptr<std::byte>> ArenaMapper::MapOnGpu(const v1::PinResponse& pin,
                                                                 cuda::Gpu& gpu) {
  const MutexLock lock(mutex_);
  ForgetDropped(pin);
  std::shared_ptr<cuda::Memory> arena = gpu_arenas_[pin.arena_id()].lock();
  if (arena == nullptr) {
    FERRY_ASSIGN_OR_RETURN(const UniqueFd fd, RequestArena(pin.arena_id()));
    FERRY_ASSIGN_OR_RETURN(arena, gpu.Import(fd.get(), pin.arena_size_bytes()));
    gpu_arenas_[pin.arena_id()] = arena;
  }
  return std::shared_ptr<std::byte>(arena->data() + pin.offset_bytes(),
                                    [arena](std::byte*) mutable { KeepAWhile(std::move(arena)); });
}

void ArenaMapper::ForgetDropped(const v1::PinResponse& pin) {
  for (const uint64_t id : pin.dropped_arena_ids()) {
    arenas_.erase(id);
    gpu_arenas_.erase(id);
  }
}

void ArenaMapper::Retain(std::shared_ptr<const Pinned> pinned) {
  const uintptr_t end = EndOf(*pinned);
  const MutexLock lock(mutex_);
  if (socket_.valid()) retained_[end] = std::move(pinned);
}

void ArenaMapper::Release(const Pinned& pinned) {
  const MutexLock lock(mutex_);
  retained_.erase(EndOf(pinned));
}

std::shared_ptr<const Pinned> ArenaMapper::Find(uintptr_t address) {
  const MutexLock lock(mutex_);
  const auto next = retained_.upper_bound(address);
  if (next == retained_.end() || address < next->first - next->second->size) return nullptr;
  return next->second;
}

void ArenaMapper::Close() {
  const MutexLock lock(mutex_);
  retained_.clear();
  arenas_.clear();
  kept_.clear();
  sealed_views_.Keep(0);
  socket_ = {};
}

absl::StatusOr<UniqueFd> ArenaMapper::RequestArena(uint64_t arena_id) {
  v1::DescriptorRequest request;
  request.set_arena_id(arena_id);
  return RequestDescriptor(socket_, request);
}

absl::StatusOr<std::shared_ptr<std::byte>> ArenaMapper::MapRange(uint64_t arena_id, int64_t offset,
                                                                 int64_t size, int flags) {
  FERRY_ASSIGN_OR_RETURN(const UniqueFd fd, RequestArena(arena_id));
  const int64_t lead = offset % sysconf(_SC_PAGESIZE);
  const int64_t length = lead + size;
  void* base = MapAligned(fd.get(), offset - lead, length, PROT_READ | PROT_WRITE, flags);
  if (base == MAP_FAILED) return ErrnoError("cannot map " + FormatSize(size));
  return std::shared_ptr<std::byte>(static_cast<std::byte*>(base) + lead,
                                    [base, length](std::byte*) { munmap(base, length); });
}

}  // namespace ferry::internal
