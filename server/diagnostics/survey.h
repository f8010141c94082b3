// What one daemon finds out by asking the others. Each function blocks.
#pragma once

#include <vector>

#include "server/node.h"

namespace ferry::server {

// The members in `status`. Without a coordinator: this daemon, and those that share its groups.
std::vector<v1::Member> KnownMembers(Node& node, const v1::NodeStatus& status);

// This daemon's answer to an Inspect().
absl::StatusOr<v1::PeerResponse> InspectSelf(Node& node, const v1::PeerRequest::Inspect& request);

// Asks all `members` in parallel.
std::vector<absl::StatusOr<v1::PeerResponse>> Inspect(Node& node,
                                                      absl::Span<const v1::Member> members,
                                                      v1::PeerRequest::Inspect::Part part);

// This daemon's status, with NodeStatus.cluster filled in from every member.
v1::NodeStatus SurveyCluster(Node& node);

absl::StatusOr<v1::Trace> GetTrace(Node& node, MemberId member_id);

}  // namespace ferry::server
