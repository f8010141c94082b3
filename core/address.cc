#include "core/address.h"

#include <arpa/inet.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "core/text.h"

namespace ferry {

absl::StatusOr<HostPort> HostPort::Parse(absl::string_view text) {
  const size_t colon = text.rfind(':');
  absl::string_view host = text.substr(0, colon);
  const bool bracketed = absl::StartsWith(host, "[") && absl::EndsWith(host, "]");
  if (bracketed) host = host.substr(1, host.size() - 2);
  const bool host_is_valid = !host.empty() && std::all_of(host.begin(), host.end(), [&](char c) {
    return absl::ascii_isalnum(c) || c == '.' || c == '-' || c == '_' || (bracketed && c == ':');
  });
  int port = 0;
  if (colon == absl::string_view::npos || !host_is_valid ||
      !absl::SimpleAtoi(text.substr(colon + 1), &port) || port < 0 || port > 65535) {
    return InvalidArgument("%s is not HOST:PORT; write it like node0:7070 or [::1]:7070",
                           Quote(text));
  }
  return HostPort{std::string(host), port};
}

std::string HostPort::ToString() const {
  return absl::StrContains(host, ':') ? absl::StrCat("[", host, "]:", port)
                                      : absl::StrCat(host, ":", port);
}

bool HostPort::IsLoopback() const {
  if (in_addr ipv4 = {}; inet_pton(AF_INET, host.c_str(), &ipv4) == 1) {
    return ntohl(ipv4.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
  }
  return host == "localhost" || host == "::1";
}

std::string DefaultSocketPath() {
  // Not $XDG_RUNTIME_DIR: a job scheduler sets it for some of a user's processes and not others.
  return absl::StrCat("/tmp/ferry-", geteuid(), "/ferryd.sock");
}

std::string DescriptorSocketPath(absl::string_view socket_path) {
  return absl::StrCat(socket_path, ".fd");
}

std::string GrpcTargetOfSocket(absl::string_view socket_path) {
  std::string target = "unix:";
  for (const char c : socket_path) {
    const bool plain = absl::ascii_isalnum(c) || (c == '/' && target.back() != '/');
    target += plain ? std::string(1, c) : absl::StrFormat("%%%02X", static_cast<uint8_t>(c));
  }
  return target;
}

absl::Status CheckSocketPath(absl::string_view socket_path) {
  const size_t limit = sizeof(sockaddr_un::sun_path) - 1 - DescriptorSocketPath("").size();
  if (socket_path.empty() || socket_path.size() > limit) {
    return InvalidArgument("the socket path %s has %d bytes; choose one of 1 to %d",
                           Quote(socket_path), socket_path.size(), limit);
  }
  return absl::OkStatus();
}

}  // namespace ferry
