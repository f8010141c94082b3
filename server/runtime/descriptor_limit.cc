#include "server/runtime/descriptor_limit.h"

#include <sys/eventfd.h>
#include <sys/resource.h>

#include <algorithm>

#include "absl/strings/str_format.h"
#include "core/os/unique_fd.h"

namespace ferry::server {
namespace {

// Each arena is also a mapping, and Linux allows a process 65,530 of those by default.
constexpr int kMostMappings = 65'530;

int DescriptorLimit() {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  return static_cast<int>(std::min<rlim_t>(limit.rlim_cur, INT32_MAX));
}

}  // namespace

absl::Status CheckDescriptorsToSpare(int count) {
  const int ceiling = std::min(DescriptorLimit(), kMostMappings) / 4 * 3;
  // A new descriptor gets the lowest free number, which is a lower bound on the number in use.
  const UniqueFd probe(eventfd(0, EFD_CLOEXEC));
  if (probe.valid() && probe.get() + count <= ceiling) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the daemon has used the %d descriptors that it may spend on tensors and groups; free some, "
      "use fewer and larger tensors, or raise its ulimit -n",
      ceiling));
}

absl::Status CheckRoomForConnection(int fd) {
  const int limit = DescriptorLimit();
  if (fd < limit - std::max(8, limit / 16)) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrFormat("the daemon has no descriptor to spare for a connection, of its %d; close "
                      "some clients, or raise its ulimit -n",
                      limit));
}

int MostIdleArenas() { return std::min(DescriptorLimit(), kMostMappings) / 8; }

int MostTcpConnections() { return std::min(DescriptorLimit(), kMostMappings) / 4; }

}  // namespace ferry::server
