#include "server/runtime/descriptor_limit.h"

#include <sys/eventfd.h>
#include <sys/resource.h>

#include <algorithm>

#include "core/unique_fd.h"

namespace ferry::server {

absl::Status CheckDescriptorsToSpare(int count) {
  // Each arena is also a mapping, and Linux allows a process 65,530 of those by default.
  constexpr rlim_t kMostThatCount = 65'530;
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  const auto ceiling = static_cast<int>(std::min(limit.rlim_cur, kMostThatCount) / 4 * 3);
  // A new descriptor gets the lowest free number, so that many are in use at least.
  const UniqueFd probe(eventfd(0, EFD_CLOEXEC));
  if (probe.valid() && probe.get() + count <= ceiling) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the daemon has used the %d descriptors that it may spend on tensors and groups; free some, "
      "use fewer and larger tensors, or raise its ulimit -n",
      ceiling));
}

}  // namespace ferry::server
