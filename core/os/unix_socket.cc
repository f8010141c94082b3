#include "core/os/unix_socket.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/text.h"

namespace ferry {
namespace {

constexpr size_t kMaxPacketBytes = 4096;

absl::StatusOr<sockaddr_un> AddressOf(const std::string& path) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  if (path.size() >= sizeof(address.sun_path)) {
    return InvalidArgument("the socket path %s is too long", Quote(path));
  }
  path.copy(address.sun_path, path.size());
  return address;
}

struct alignas(cmsghdr) ControlBuffer {
  std::array<char, CMSG_SPACE(sizeof(int))> bytes{};
};

}  // namespace

absl::StatusOr<UniqueFd> ConnectUnix(const std::string& path, int type, absl::Duration timeout) {
  FERRY_ASSIGN_OR_RETURN(const sockaddr_un address, AddressOf(path));
  UniqueFd fd(socket(AF_UNIX, type | SOCK_CLOEXEC, 0));
  const timeval limit = absl::ToTimeval(timeout);
  if (!fd.valid() || setsockopt(fd.get(), SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof(limit)) != 0 ||
      setsockopt(fd.get(), SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof(limit)) != 0 ||
      TEMP_FAILURE_RETRY(
          connect(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address))) != 0) {
    return ErrnoError(absl::StrCat("cannot connect to ", Quote(path)));
  }
  return fd;
}

absl::StatusOr<UniqueFd> ListenUnix(const std::string& path, int type) {
  FERRY_ASSIGN_OR_RETURN(const sockaddr_un address, AddressOf(path));
  UniqueFd fd(socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!fd.valid() ||
      bind(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0 ||
      listen(fd.get(), SOMAXCONN) != 0) {
    return ErrnoError(absl::StrCat("cannot listen on ", Quote(path)));
  }
  return fd;
}

absl::StatusOr<uid_t> PeerUser(int socket) {
  ucred credentials{};
  socklen_t size = sizeof(credentials);
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &credentials, &size) != 0) {
    return ErrnoError("SO_PEERCRED");
  }
  return credentials.uid;
}

bool PeerIsInGroup(int socket, gid_t group) {
  ucred credentials{};
  socklen_t size = sizeof(credentials);
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &credentials, &size) != 0) return false;
  if (credentials.gid == group) return true;
  size = 0;
  getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, nullptr, &size);  // Fails, and gives the size.
  std::vector<gid_t> groups(size / sizeof(gid_t));
  return getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, groups.data(), &size) == 0 &&
         std::ranges::count(groups, group) > 0;
}

absl::Status SendPacket(int socket, absl::string_view bytes, int fd) {
  iovec data = {const_cast<char*>(bytes.data()), bytes.size()};
  msghdr message = {.msg_iov = &data, .msg_iovlen = 1};
  ControlBuffer control;
  if (fd >= 0) {
    message.msg_control = control.bytes.data();
    message.msg_controllen = control.bytes.size();
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    header->cmsg_len = CMSG_LEN(sizeof(fd));
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(header), &fd, sizeof(fd));
  }
  if (TEMP_FAILURE_RETRY(sendmsg(socket, &message, MSG_NOSIGNAL)) < 0) return ErrnoError("sendmsg");
  return absl::OkStatus();
}

absl::StatusOr<Packet> ReceivePacket(int socket) {
  Packet packet = {.bytes = std::string(kMaxPacketBytes, '\0')};
  iovec data = {packet.bytes.data(), packet.bytes.size()};
  ControlBuffer control;
  // CMSG_LEN and not CMSG_SPACE, whose padding has room for a second descriptor, which would leak.
  msghdr message = {.msg_iov = &data,
                    .msg_iovlen = 1,
                    .msg_control = control.bytes.data(),
                    .msg_controllen = CMSG_LEN(sizeof(int))};
  const ssize_t size = TEMP_FAILURE_RETRY(recvmsg(socket, &message, MSG_CMSG_CLOEXEC));
  if (size < 0) return ErrnoError("recvmsg");
  if (const cmsghdr* header = CMSG_FIRSTHDR(&message); header != nullptr &&
                                                       header->cmsg_type == SCM_RIGHTS &&
                                                       header->cmsg_len == CMSG_LEN(sizeof(int))) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(header), sizeof(fd));
    packet.fd = UniqueFd(fd);
  }
  if (size == 0) return absl::UnavailableError("the other end closed the socket");
  packet.bytes.resize(size);
  return packet;
}

}  // namespace ferry
