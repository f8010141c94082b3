#include "client/cli/cluster_text.h"
#include "client/cli/commands.h"
#include "client/cli/counted.h"
#include "core/text.h"
#include "core/wire.h"

namespace ferry::cli {
namespace {

absl::Status PrintJson(const v1::NodeStatus& status) {
  FERRY_ASSIGN_OR_RETURN(const std::string json, ToJson(status));
  absl::PrintF("%s\n", json);
  return absl::OkStatus();
}

void PrintNode(const v1::NodeStatus& status) {
  absl::PrintF("node     %s, ferryd %s, %s, %s resident\n", Quote(status.name()), status.version(),
               Counted(status.thread_count(), "thread"), FormatSize(status.resident_bytes()));
  absl::PrintF("clients  %d, with %s and %s\n", status.client_count(),
               Counted(status.tensor_count(), "tensor"),
               Counted(status.open_task_count(), "open task"));
  for (const v1::NodeStatus::Memory& memory : status.memory()) {
    absl::PrintF("memory   %s: %s used, %s reserved, limit %s\n", memory.device(),
                 FormatSize(memory.used_bytes()), FormatSize(memory.reserved_bytes()),
                 FormatSize(memory.limit_bytes()));
  }
  if (const auto& weights = status.weights(); weights.shard_count() + weights.copy_count() > 0) {
    absl::PrintF("weights  %s in %s, %s in %s, %s sent\n", FormatSize(weights.shard_bytes()),
                 Counted(weights.shard_count(), "shard"), FormatSize(weights.copy_bytes()),
                 Counted(weights.copy_count(), "fetched copy", "fetched copies"),
                 FormatSize(weights.sent_bytes()));
  }
  if (status.weights().stored_count() > 0) {
    absl::PrintF("disk     %s\n", Counted(status.weights().stored_count(), "version"));
  }
  for (const std::string& problem : status.weights().storage_problems()) {
    absl::PrintF("disk     PROBLEM: %s\n", Printable(problem, 2000));
  }
  for (const std::string& failure : status.weights().publish_failures()) {
    absl::PrintF("publish  PROBLEM: %s\n", Printable(failure, 2000));
  }
  for (const v1::NodeStatus::Gpu& gpu : status.gpus()) {
    absl::PrintF("gpu      %s: %s, %s%s\n", gpu.device(), gpu.model(), gpu.uuid(),
                 gpu.failure().empty() ? "" : ", FAILED: " + gpu.failure());
  }
}

void PrintGroupsAndMembers(const v1::NodeStatus& status) {
  for (const v1::NodeStatus::Group& group : status.groups()) {
    absl::PrintF("group    %s%s: %s on %s, %s here, %s finished\n", Quote(group.name()),
                 group.namespace_().empty() ? "" : " of " + Quote(group.namespace_()),
                 Counted(group.size(), "rank"), Counted(group.node_count(), "node"),
                 FormatRanks(group.local_ranks()),
                 Counted(group.finished_collective_count(), "collective"));
  }
  for (const v1::Member& member : status.members()) {
    absl::PrintF("member   %s%s%s\n", Quote(member.name()),
                 member.address().empty() ? "" : " at " + Printable(member.address(), 256),
                 &member == &status.members(0) ? ", coordinator" : "");
  }
}

void PrintElection(const v1::ElectionStatus& election) {
  absl::PrintF("leader   %s\n",
               election.term() == 0
                   ? "none is known"
                   : absl::StrFormat("%s at %s, in term %d", Quote(election.leader().name()),
                                     Printable(election.leader().address(), 256), election.term()));
  absl::PrintF("etcd     %s\n", Printable(election.etcd(), 2000));
  if (!election.etcd_error().empty()) {
    absl::PrintF("         PROBLEM: %s\n", Printable(election.etcd_error(), 2000));
  }
}

}  // namespace

absl::Status RunStatus(const ConnectOptions& connect, bool whole_cluster, bool json) {
  FERRY_ASSIGN_OR_RETURN(const Client client, Client::Connect(connect));
  FERRY_ASSIGN_OR_RETURN(v1::NodeStatus status, client.GetStatus(whole_cluster));
  // Do not count this command's own client.
  status.set_client_count(status.client_count() - 1);
  for (int i = 0; i < status.cluster().nodes_size(); ++i) {
    v1::ClusterStatus::Node& node = *status.mutable_cluster()->mutable_nodes(i);
    if (node.member().id() != status.member_id() || !node.has_status()) continue;
    node.mutable_status()->set_client_count(node.status().client_count() - 1);
  }
  if (json) return PrintJson(status);
  PrintNode(status);
  if (status.has_election()) PrintElection(status.election());
  if (!status.coordinator_error().empty()) {
    absl::PrintF("cluster  PROBLEM: %s\n", status.coordinator_error());
  }
  whole_cluster ? PrintCluster(status) : PrintGroupsAndMembers(status);
  return absl::OkStatus();
}

}  // namespace ferry::cli
