#include "server/telemetry/group_summary.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "core/limits.h"

namespace ferry::server {
namespace {

// One node's status of one group.
struct Report {
  const std::string* node;
  const v1::NodeStatus::Group* group;
};

bool IsLonger(const google::protobuf::Duration& a, const google::protobuf::Duration& b) {
  return std::pair(a.seconds(), a.nanos()) > std::pair(b.seconds(), b.nanos());
}

void AddAbsence(const std::string& node, const std::vector<int>& ranks,
                v1::ClusterStatus::Group& summary) {
  if (ranks.empty()) return;
  v1::ClusterStatus::Group::Absence& absence = *summary.add_absences();
  absence.set_node(node);
  absence.mutable_ranks()->Add(ranks.begin(), ranks.end());
}

// Also sets the summary's wait, to the longest.
std::set<int> ArrivedRanks(const std::vector<Report>& reports, v1::ClusterStatus::Group& summary) {
  std::set<int> arrived;
  for (const auto& [node, group] : reports) {
    if (group->finished_collective_count() > summary.finished_collective_count()) {
      arrived.insert(group->local_ranks().begin(), group->local_ranks().end());
    } else if (group->has_wait()) {
      const v1::Wait& wait = group->wait();
      arrived.insert(wait.arrived_ranks().begin(), wait.arrived_ranks().end());
      if (!summary.has_wait() || IsLonger(wait.duration(), summary.wait().duration())) {
        *summary.mutable_wait() = wait;
      }
    }
  }
  return arrived;
}

v1::ClusterStatus::Group Summarize(const std::vector<Report>& reports) {
  const v1::NodeStatus::Group& first = *reports[0].group;
  v1::ClusterStatus::Group summary;
  summary.set_namespace_(first.namespace_());
  summary.set_name(first.name());
  summary.set_size(first.size());
  summary.set_is_forming(first.epoch_id() == 0);
  uint64_t finished = first.finished_collective_count();
  std::set<int> heard;
  for (const auto& [node, group] : reports) {
    finished = std::min(finished, group->finished_collective_count());
    heard.insert(group->local_ranks().begin(), group->local_ranks().end());
    if (summary.end_cause().empty()) summary.set_end_cause(group->end_cause());
  }
  summary.set_finished_collective_count(finished);
  if (!summary.end_cause().empty()) return summary;

  const std::set<int> arrived = ArrivedRanks(reports, summary);
  std::vector<int> unheard;
  for (int rank = 0; rank < std::min(first.size(), kMaxRanks); ++rank) {
    if (!heard.contains(rank)) unheard.push_back(rank);
  }
  if (summary.is_forming()) {
    AddAbsence("", unheard, summary);
  } else {
    summary.mutable_unknown_ranks()->Add(unheard.begin(), unheard.end());
  }
  if (!summary.has_wait()) return summary;
  summary.mutable_wait()->mutable_arrived_ranks()->Assign(arrived.begin(), arrived.end());
  for (const auto& [node, group] : reports) {
    std::vector<int> absent(group->local_ranks().begin(), group->local_ranks().end());
    std::erase_if(absent, [&](int rank) { return arrived.contains(rank); });
    AddAbsence(*node, absent, summary);
  }
  return summary;
}

}  // namespace

void SummarizeGroups(v1::ClusterStatus& cluster) {
  std::map<std::tuple<std::string, std::string, uint64_t>, std::vector<Report>> by_epoch;
  for (const v1::ClusterStatus::Node& node : cluster.nodes()) {
    for (const auto* groups : {&node.status().groups(), &node.status().forming_groups()}) {
      for (const v1::NodeStatus::Group& group : *groups) {
        by_epoch[{group.namespace_(), group.name(), group.epoch_id()}].push_back(
            {&node.member().name(), &group});
      }
    }
  }
  for (const auto& [key, reports] : by_epoch) *cluster.add_groups() = Summarize(reports);
}

}  // namespace ferry::server
