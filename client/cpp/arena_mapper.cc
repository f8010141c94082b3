#include "client/cpp/arena_mapper.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "core/address.h"
#include "core/pages.h"
#include "core/text.h"
#include "core/unix_socket.h"
#include "core/wire.h"

namespace ferry::internal {

absl::StatusOr<std::unique_ptr<ArenaMapper>> ArenaMapper::Attach(const std::string& socket_path,
                                                                 const std::string& client_secret) {
  FERRY_ASSIGN_OR_RETURN(UniqueFd socket, ConnectUnix(DescriptorSocketPath(socket_path),
                                                      SOCK_SEQPACKET, absl::Seconds(30)));
  // Root may use anyone's daemon, but the default path is one that anyone could have taken.
  FERRY_ASSIGN_OR_RETURN(const uid_t owner, PeerUser(socket.get()));
  const bool root_chose_it = geteuid() == 0 && socket_path != DefaultSocketPath();
  if (owner != geteuid() && owner != 0 && !root_chose_it) {
    return absl::PermissionDeniedError(absl::StrFormat(
        "the daemon at %s runs as user %d; use one of your own", Quote(socket_path), owner));
  }

  std::unique_ptr<ArenaMapper> mapper(new ArenaMapper(std::move(socket)));
  // Where the kernel has no pidfds, the daemon goes by the sockets alone.
  const UniqueFd process(static_cast<int>(syscall(SYS_pidfd_open, getpid(), 0)));
  v1::DescriptorRequest request;
  request.set_client_secret(client_secret);
  FERRY_RETURN_IF_ERROR(mapper->Request(request, process.get()).status());
  return mapper;
}

absl::StatusOr<std::shared_ptr<std::byte>> ArenaMapper::Map(const v1::PinResponse& pin) {
  std::unique_lock lock(mutex_);
  for (const uint64_t id : pin.dropped_arena_ids()) arenas_.erase(id);
  if (pin.size_bytes() == 0) return nullptr;
  const bool is_new = !arenas_.contains(pin.arena_id());
  if (is_new) {
    FERRY_ASSIGN_OR_RETURN(auto arena, MapArena(pin.arena_id(), pin.arena_size_bytes()));
    arenas_[pin.arena_id()] = std::move(arena);
  }
  const std::shared_ptr<std::byte>& arena = arenas_[pin.arena_id()];
  std::shared_ptr<std::byte> bytes(arena, arena.get() + pin.offset_bytes());
  lock.unlock();
  if (is_new) FaultIn(bytes.get(), pin.size_bytes());
  return bytes;
}

void ArenaMapper::Retain(uint64_t tensor_id, std::shared_ptr<void> pin) {
  const std::lock_guard lock(mutex_);
  if (socket_.valid()) retained_[tensor_id] = std::move(pin);
}

void ArenaMapper::Release(uint64_t tensor_id) {
  const std::lock_guard lock(mutex_);
  retained_.erase(tensor_id);
}

void ArenaMapper::Close() {
  const std::lock_guard lock(mutex_);
  retained_.clear();
  arenas_.clear();
  socket_ = {};
}

absl::StatusOr<UniqueFd> ArenaMapper::Request(const v1::DescriptorRequest& request, int fd) {
  const absl::Status sent = SendPacket(socket_.get(), request.SerializeAsString(), fd);
  absl::StatusOr<Packet> packet = sent.ok() ? ReceivePacket(socket_.get()) : sent;
  v1::DescriptorResponse response;
  if (!packet.ok() || !response.ParseFromString(packet->bytes)) {
    socket_ = {};  // A late answer would be taken for the next one.
    return absl::UnavailableError(
        absl::StrFormat("lost the daemon's descriptor socket (%s)", packet.status().message()));
  }
  FERRY_RETURN_IF_ERROR(FromProto(response.error()));
  return std::move(packet->fd);
}

absl::StatusOr<std::shared_ptr<std::byte>> ArenaMapper::MapArena(uint64_t id, int64_t size) {
  v1::DescriptorRequest request;
  request.set_arena_id(id);
  FERRY_ASSIGN_OR_RETURN(const UniqueFd fd, Request(request, -1));
  if (!fd.valid()) {
    return absl::ResourceExhaustedError("this process has no descriptor to spare; raise ulimit -n");
  }
  void* base = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd.get(), 0);
  if (base == MAP_FAILED) return ErrnoError("cannot map " + FormatSize(size));
  return std::shared_ptr<std::byte>(static_cast<std::byte*>(base),
                                    [size](std::byte* mapped) { munmap(mapped, size); });
}

}  // namespace ferry::internal
