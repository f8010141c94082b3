#include "server/cluster/group_errors.h"

#include "absl/strings/str_cat.h"
#include "core/limits.h"
#include "core/text.h"
#include "core/wire.h"

namespace ferry::server {

std::string DescribeGroup(absl::string_view name_space, absl::string_view name) {
  return absl::StrCat("group ", Quote(name),
                      name_space.empty() ? "" : " of namespace " + Quote(name_space));
}

absl::Status NodeLostError(const v1::Epoch& epoch, const v1::Epoch::Node& node,
                           absl::string_view cause) {
  return PeerLostError(
      absl::StrFormat("%s lost %s with node %s: %s; check that daemon, and %s",
                      DescribeGroup(epoch.namespace_(), epoch.group()), FormatRanks(node.ranks()),
                      Quote(node.member().name()), cause, kGroupRemedy),
      node.ranks());
}

absl::Status CheckClaim(const v1::PeerRequest::ClaimSeat& claim) {
  if (claim.group().empty()) return InvalidArgument("the group's name is empty; give it one");
  FERRY_RETURN_IF_ERROR(CheckName("group name", claim.group()));
  const std::string group = DescribeGroup(claim.namespace_(), claim.group());
  if (claim.size() < 1 || claim.size() > kMaxRanks) {
    return InvalidArgument("the size of %s is %d; it must be from 1 to %d", group, claim.size(),
                           kMaxRanks);
  }
  if (claim.rank() < 0 || claim.rank() >= claim.size()) {
    return InvalidArgument("there is no rank %d in %s; ranks go from 0 to %d", claim.rank(), group,
                           claim.size() - 1);
  }
  return FromProto(claim.timeout()).status();
}

}  // namespace ferry::server
