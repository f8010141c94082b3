#pragma once

#include <string>

#include "absl/status/status.h"
#include "proto/peer.pb.h"

// Error messages about a group, shared by the coordinator and the group's nodes.
namespace ferry::server {

// The suffix of every error that ends an epoch.
inline constexpr char kGroupRemedy[] = "recover or shrink the group to go on";

// "group 'name'", with the namespace if there is one.
std::string DescribeGroup(absl::string_view name_space, absl::string_view name);

// PeerLost, blaming the node's ranks.
absl::Status NodeLostError(const v1::Epoch& epoch, const v1::Epoch::Node& node,
                           absl::string_view cause);

// Refuses a bad name, rank or size.
absl::Status CheckClaim(const v1::PeerRequest::ClaimSeat& claim);

}  // namespace ferry::server
