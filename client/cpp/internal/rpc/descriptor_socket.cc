#include "client/cpp/internal/rpc/descriptor_socket.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "core/address.h"
#include "core/os/unix_socket.h"
#include "core/text.h"
#include "core/wire.h"

namespace ferry::internal {
namespace {

// Whether this process is in the daemon's --socket_group.
bool IsSharedWithUs(const std::string& socket_path) {
  struct stat info = {};
  return stat(socket_path.c_str(), &info) == 0 && (info.st_mode & 0077) == 0060 &&
         (info.st_gid == getegid() || group_member(info.st_gid) != 0);
}

bool HasHungUp(int socket) {
  pollfd watched = {.fd = socket};
  return poll(&watched, 1, 0) == 1 && (watched.revents & POLLHUP) != 0;
}

absl::StatusOr<UniqueFd> Ask(UniqueFd& socket, const v1::DescriptorRequest& request, int fd) {
  const absl::Status sent = SendPacket(socket.get(), request.SerializeAsString(), fd);
  absl::StatusOr<Packet> packet = sent.ok() ? ReceivePacket(socket.get()) : sent;
  // A daemon that refuses the connection says why and hangs up, and the hang-up may show first.
  if (!packet.ok() && HasHungUp(socket.get())) packet = ReceivePacket(socket.get());
  v1::DescriptorResponse response;
  if (!packet.ok() || !response.ParseFromString(packet->bytes)) {
    socket = {};  // A late answer would be mistaken for the next request's.
    return absl::UnavailableError(
        absl::StrFormat("lost the daemon's descriptor socket (%s)", packet.status().message()));
  }
  FERRY_RETURN_IF_ERROR(FromProto(response.error()));
  return std::move(packet->fd);
}

}  // namespace

absl::StatusOr<UniqueFd> ConnectToDescriptorSocket(const std::string& socket_path) {
  FERRY_ASSIGN_OR_RETURN(UniqueFd socket, ConnectUnix(DescriptorSocketPath(socket_path),
                                                      SOCK_SEQPACKET, absl::Seconds(30)));
  // Any user could have bound the default path, so check who runs the daemon.
  FERRY_ASSIGN_OR_RETURN(const uid_t owner, PeerUser(socket.get()));
  const bool was_chosen =
      socket_path != DefaultSocketPath() && (geteuid() == 0 || IsSharedWithUs(socket_path));
  if (owner == geteuid() || owner == 0 || was_chosen) return socket;
  return absl::PermissionDeniedError(absl::StrFormat(
      "the daemon at %s runs as user %d; use one of your own", Quote(socket_path), owner));
}

absl::Status FindRefusal(const std::string& socket_path) {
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

absl::Status AttachProcess(UniqueFd& socket, const std::string& client_secret) {
  // If the kernel has no pidfds, the daemon detects this process's death by its sockets alone.
  const UniqueFd process(static_cast<int>(syscall(SYS_pidfd_open, getpid(), 0)));
  v1::DescriptorRequest request;
  request.set_client_secret(client_secret);
  return Ask(socket, request, process.get()).status();
}

absl::StatusOr<UniqueFd> RequestDescriptor(UniqueFd& socket, const v1::DescriptorRequest& request) {
  FERRY_ASSIGN_OR_RETURN(UniqueFd fd, Ask(socket, request, -1));
  if (fd.valid()) return fd;
  return absl::ResourceExhaustedError("this process has no descriptor to spare; raise ulimit -n");
}

}  // namespace ferry::internal
