#include "client/cpp/arena_mapper.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "client/cpp/gpu_janitor.h"
#include "core/address.h"
#include "core/pages.h"
#include "core/text.h"
#include "core/unix_socket.h"
#include "core/wire.h"

namespace ferry::internal {
namespace {

uintptr_t EndOf(const Pinned& pinned) {
  return reinterpret_cast<uintptr_t>(pinned.data.get()) + pinned.size;
}

// Whether its --socket_group is one of ours.
bool IsSharedWithUs(const std::string& socket_path) {
  struct stat info = {};
  return stat(socket_path.c_str(), &info) == 0 && (info.st_mode & 0077) == 0060 &&
         (info.st_gid == getegid() || group_member(info.st_gid) != 0);
}

}  // namespace

absl::Status ArenaMapper::FindRefusal(const std::string& socket_path) {
  const absl::StatusOr<UniqueFd> socket =
      ConnectUnix(DescriptorSocketPath(socket_path), SOCK_SEQPACKET, absl::Seconds(1));
  if (absl::IsPermissionDenied(socket.status())) {
    return absl::PermissionDeniedError(absl::StrFormat(
        "user %d may not open %s; use a daemon of your own, or join that one's --socket_group",
        geteuid(), Quote(socket_path)));
  }
  if (!socket.ok())
    return absl::IsResourceExhausted(socket.status()) ? socket.status() : absl::OkStatus();
  shutdown(socket->get(), SHUT_WR);
  const absl::StatusOr<Packet> packet = ReceivePacket(socket->get());
  v1::DescriptorResponse response;
  if (!packet.ok() || !response.ParseFromString(packet->bytes)) return absl::OkStatus();
  return FromProto(response.error());
}

absl::StatusOr<std::unique_ptr<ArenaMapper>> ArenaMapper::Attach(const std::string& socket_path,
                                                                 const std::string& client_secret) {
  FERRY_ASSIGN_OR_RETURN(UniqueFd socket, ConnectUnix(DescriptorSocketPath(socket_path),
                                                      SOCK_SEQPACKET, absl::Seconds(30)));
  // The default path is one that anyone could have taken.
  FERRY_ASSIGN_OR_RETURN(const uid_t owner, PeerUser(socket.get()));
  const bool was_chosen =
      socket_path != DefaultSocketPath() && (geteuid() == 0 || IsSharedWithUs(socket_path));
  if (owner != geteuid() && owner != 0 && !was_chosen) {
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
  ForgetDropped(pin);
  if (pin.size_bytes() == 0) return nullptr;
  if (pin.read_only()) {
    return MapRange(pin.arena_id(), pin.offset_bytes(), pin.size_bytes(), MAP_PRIVATE);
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

absl::StatusOr<std::shared_ptr<std::byte>> ArenaMapper::MapOnGpu(const v1::PinResponse& pin,
                                                                 cuda::Gpu& gpu) {
  const std::lock_guard lock(mutex_);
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
  const std::lock_guard lock(mutex_);
  if (socket_.valid()) retained_[end] = std::move(pinned);
}

void ArenaMapper::Release(const Pinned& pinned) {
  const std::lock_guard lock(mutex_);
  retained_.erase(EndOf(pinned));
}

std::shared_ptr<const Pinned> ArenaMapper::Find(uintptr_t address) {
  const std::lock_guard lock(mutex_);
  const auto next = retained_.upper_bound(address);
  if (next == retained_.end() || address < next->first - next->second->size) return nullptr;
  return next->second;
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

absl::StatusOr<UniqueFd> ArenaMapper::RequestArena(uint64_t arena_id) {
  v1::DescriptorRequest request;
  request.set_arena_id(arena_id);
  FERRY_ASSIGN_OR_RETURN(UniqueFd fd, Request(request, -1));
  if (fd.valid()) return fd;
  return absl::ResourceExhaustedError("this process has no descriptor to spare; raise ulimit -n");
}

absl::StatusOr<std::shared_ptr<std::byte>> ArenaMapper::MapRange(uint64_t arena_id, int64_t offset,
                                                                 int64_t size, int flags) {
  FERRY_ASSIGN_OR_RETURN(const UniqueFd fd, RequestArena(arena_id));
  const int64_t lead = offset % sysconf(_SC_PAGESIZE);
  const int64_t length = lead + size;
  void* base = mmap(nullptr, length, PROT_READ | PROT_WRITE, flags, fd.get(), offset - lead);
  if (base == MAP_FAILED) return ErrnoError("cannot map " + FormatSize(size));
  return std::shared_ptr<std::byte>(static_cast<std::byte*>(base) + lead,
                                    [base, length](std::byte*) { munmap(base, length); });
}

}  // namespace ferry::internal
