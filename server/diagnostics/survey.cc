#include "server/diagnostics/survey.h"

#include <algorithm>
#include <map>

#include "absl/time/clock.h"
#include "core/text.h"
#include "core/wire.h"
#include "server/cluster/test_port.h"
#include "server/diagnostics/status.h"
#include "server/runtime/waiting.h"
#include "server/telemetry/clock_shift.h"
#include "server/telemetry/group_summary.h"

namespace ferry::server {

std::vector<v1::Member> KnownMembers(Node& node, const v1::NodeStatus& status) {
  if (!status.members().empty()) return {status.members().begin(), status.members().end()};
  std::map<std::pair<std::string, MemberId>, v1::Member> known;
  const auto add = [&](const v1::Member& member) { known[{member.name(), IdOf(member)}] = member; };
  add(node.cluster.self());
  for (const std::shared_ptr<Group>& group : node.groups.All()) {
    for (const v1::Epoch::Node& other : group->epoch().nodes()) add(other.member());
  }
  std::vector<v1::Member> members;
  members.reserve(known.size());
  for (auto& [key, member] : known) members.push_back(std::move(member));
  return members;
}

absl::StatusOr<v1::PeerResponse> InspectSelf(Node& node, const v1::PeerRequest::Inspect& request) {
  if (request.member_id() != node.cluster.self().id()) {
    return absl::UnavailableError("another daemon now listens at that address");
  }
  v1::PeerResponse response;
  if (request.part() == v1::PeerRequest::Inspect::PART_TRACE) {
    *response.mutable_trace() = node.op_log.Trace();
  } else if (request.part() == v1::PeerRequest::Inspect::PART_TEST_PORT) {
    FERRY_ASSIGN_OR_RETURN(*response.mutable_test_port(),
                           OpenTestPort(node.setup.advertised_ip, node.loop));
  } else {
    *response.mutable_status() = DescribeNode(node);
  }
  return response;
}

std::vector<absl::StatusOr<v1::PeerResponse>> Inspect(Node& node,
                                                      absl::Span<const v1::Member> members,
                                                      v1::PeerRequest::Inspect::Part part) {
  std::vector<Future<absl::StatusOr<v1::PeerResponse>>> pending(members.size());
  for (size_t i = 0; i < members.size(); ++i) {
    v1::PeerRequest request;
    request.set_protocol_version(kPeerProtocolVersion);
    request.mutable_inspect()->set_member_id(members[i].id());
    request.mutable_inspect()->set_part(part);
    if (members[i].id() == node.cluster.self().id()) {
      pending[i].Set(InspectSelf(node, request.inspect()));
    } else {
      node.cluster.peers().Call(members[i].address(), request, kStatusPatience,
                                pending[i].Setter());
    }
  }
  std::vector<absl::StatusOr<v1::PeerResponse>> answers;
  answers.reserve(pending.size());
  for (const auto& answer : pending) answers.push_back(answer.Await({}));
  return answers;
}

v1::NodeStatus SurveyCluster(Node& node) {
  v1::NodeStatus status = AwaitStatus(node);
  const std::vector<v1::Member> members = KnownMembers(node, status);
  auto answers = Inspect(node, members, v1::PeerRequest::Inspect::PART_STATUS);
  for (size_t i = 0; i < members.size(); ++i) {
    v1::ClusterStatus::Node& entry = *status.mutable_cluster()->add_nodes();
    *entry.mutable_member() = members[i];
    entry.set_error(ToProto(answers[i].status()).message());
    if (!answers[i].ok()) continue;
    entry.mutable_status()->Swap(answers[i]->mutable_status());
    MeasureLag(status.models(), *entry.mutable_status()->mutable_weights());
  }
  SummarizeGroups(*status.mutable_cluster());
  return status;
}

absl::StatusOr<v1::Trace> GetTrace(Node& node, MemberId member_id) {
  if (member_id == MemberId{} || member_id == IdOf(node.cluster.self())) return node.op_log.Trace();
  std::vector<v1::Member> members = KnownMembers(node, {});  // The coordinator may be stuck.
  if (std::ranges::count(members, Raw(member_id), &v1::Member::id) == 0) {
    members = KnownMembers(node, AwaitStatus(node));
  }
  const auto member = std::ranges::find(members, Raw(member_id), &v1::Member::id);
  if (member == members.end()) {
    return absl::NotFoundError(absl::StrFormat(
        "the cluster has no member %d; give an id that GetStatus lists", Raw(member_id)));
  }
  const int64_t asked_ns = absl::GetCurrentTimeNanos();
  auto answer = std::move(Inspect(node, {*member}, v1::PeerRequest::Inspect::PART_TRACE)[0]);
  FERRY_RETURN_IF_ERROR(Annotate(answer.status(), "node " + Quote(member->name())));
  v1::Trace& trace = *answer->mutable_trace();
  trace.set_clock_shift_ns(ClockShift(asked_ns, trace.now_ns(), absl::GetCurrentTimeNanos()));
  return std::move(trace);
}

}  // namespace ferry::server
