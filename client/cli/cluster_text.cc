#include "client/cli/cluster_text.h"

#include <algorithm>
#include <array>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cli/counted.h"
#include "core/limits.h"
#include "core/text.h"
#include "core/wire.h"

namespace ferry::cli {
namespace {

using Node = v1::ClusterStatus::Node;
using Row = std::array<std::string, 7>;

std::string Name(const std::string& name_space, const std::string& name) {
  return Quote(name) + (name_space.empty() ? "" : " of " + Quote(name_space));
}

Row RowOf(const Node& node, bool is_coordinator) {
  const v1::NodeStatus& status = node.status();
  Row row = {Printable(node.member().name(), kMaxNameBytes),
             Printable(node.member().address(), 256),
             !node.has_status()     ? "SILENT"
             : status.is_draining() ? "draining"
                                    : "serving"};
  if (is_coordinator) row[2] += ", coordinator";
  if (!node.has_status()) return row;
  row[3] = absl::StrCat(status.client_count());
  row[4] = absl::StrCat(status.running_op_count(), " + ", status.queued_op_count(), " queued");
  row[5] = FormatSize(status.weights().shard_bytes() + status.weights().copy_bytes());
  row[6] = absl::StrJoin(status.memory(), ", ", [](std::string* out, const auto& memory) {
    absl::StrAppend(out, memory.device(), " ", FormatSize(memory.used_bytes()), " of ",
                    FormatSize(memory.limit_bytes()));
  });
  return row;
}

void PrintTable(const std::vector<Row>& rows) {
  std::array<int, std::tuple_size_v<Row>> widths = {};
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      widths[i] = std::max(widths[i], static_cast<int>(row[i].size()));
    }
  }
  for (const Row& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i)
      absl::StrAppendFormat(&line, "%-*s  ", widths[i], row[i]);
    absl::PrintF("%s\n", absl::StripTrailingAsciiWhitespace(line));
  }
}

// For the other nodes: the problems of the daemon that was asked have been printed already.
void PrintProblems(const Node& node, const std::string& own_version) {
  const auto print = [&](absl::string_view text) {
    absl::PrintF("PROBLEM  on %s: %s\n", Quote(node.member().name()), Printable(text, 2000));
  };
  if (!node.has_status()) return print(node.error());
  for (const std::string& problem : node.status().weights().storage_problems()) print(problem);
  for (const std::string& failure : node.status().weights().publish_failures()) print(failure);
  for (const v1::NodeStatus::Gpu& gpu : node.status().gpus()) {
    if (!gpu.failure().empty()) print(gpu.failure());
  }
  if (node.status().version() != own_version) print("it runs ferryd " + node.status().version());
}

void PrintWait(const v1::ClusterStatus::Group& group) {
  const v1::Wait& wait = group.wait();
  const absl::Duration waited = FromProto(wait.duration()).value_or(absl::ZeroDuration());
  absl::PrintF("         in %s for %.1f s\n         arrived: %s\n", Printable(wait.op(), 64),
               absl::ToDoubleSeconds(waited), FormatRanks(wait.arrived_ranks()));
  for (const auto& absence : group.absences()) {
    absl::PrintF("         NOT ARRIVED: %s%s\n", FormatRanks(absence.ranks()),
                 absence.node().empty() ? "" : " on " + Quote(absence.node()));
  }
}

void PrintGroup(const v1::ClusterStatus::Group& group) {
  absl::PrintF("group    %s: %s, %s\n", Name(group.namespace_(), group.name()),
               Counted(group.size(), "rank"),
               group.is_forming()
                   ? "forming"
                   : Counted(group.finished_collective_count(), "collective") + " finished");
  if (!group.end_cause().empty())
    absl::PrintF("         ended: %s\n", Printable(group.end_cause(), 2000));
  if (group.has_wait()) PrintWait(group);
  if (!group.unknown_ranks().empty()) {
    absl::PrintF("         NO WORD from the daemon of %s\n", FormatRanks(group.unknown_ranks()));
  }
}

void PrintFeed(const v1::Member& member, const v1::NodeStatus::Weights::Feed& feed) {
  const auto quote = [](std::string* out, const std::string& name) { *out += Quote(name); };
  const bool is_running = feed.missing_bytes() > 0;
  absl::PrintF("         %s %s version %d from %s %s%s\n", Quote(member.name()),
               is_running ? "takes" : "took", feed.version(),
               feed.is_from_relay() ? "relay" : "the shards on",
               absl::StrJoin(feed.nodes(), ", ", quote),
               is_running ? ", with " + FormatSize(feed.missing_bytes()) + " to go" : "");
}

void PrintReaders(const v1::ModelStatus& model, const v1::ClusterStatus& cluster) {
  constexpr int kMostNamed = 16;
  int count = 0;
  int behind_count = 0;
  std::string behind;
  for (const Node& node : cluster.nodes()) {
    for (const v1::Reader& reader : node.status().weights().readers()) {
      if (reader.model() != model.name() || reader.namespace_() != model.namespace_()) continue;
      ++count;
      if (reader.lag() == 0 || ++behind_count > kMostNamed) continue;
      absl::StrAppendFormat(&behind, "         reader %s on %s has version %d, with a lag of %d\n",
                            Quote(reader.name()), Quote(node.member().name()), reader.version(),
                            reader.lag());
    }
  }
  if (count == 0) return;
  absl::PrintF("         %d of %d readers have applied it\n%s", count - behind_count, count,
               behind);
  if (behind_count > kMostNamed) absl::PrintF("         ferry readers lists the rest\n");
}

void PrintModel(const v1::ModelStatus& model, const v1::ClusterStatus& cluster) {
  absl::PrintF("model    %s: version %d, %s, %s, %d kept\n", Name(model.namespace_(), model.name()),
               model.version(), FormatSize(model.size_bytes()),
               !model.unavailable_reason().empty()
                   ? "UNAVAILABLE: " + Printable(model.unavailable_reason(), 512)
               : model.on_disk() ? "on disk"
                                 : "in memory",
               model.version_count());
  PrintReaders(model, cluster);
  for (const Node& node : cluster.nodes()) {
    for (const auto& feed : node.status().weights().feeds()) {
      if (feed.model() == model.name() && feed.namespace_() == model.namespace_()) {
        PrintFeed(node.member(), feed);
      }
    }
  }
}

}  // namespace

void PrintCluster(const v1::NodeStatus& status) {
  const v1::ClusterStatus& cluster = status.cluster();
  std::vector<Row> rows = {{"NODE", "ADDRESS", "STATE", "CLIENTS", "OPS", "WEIGHTS", "MEMORY"}};
  for (const Node& node : cluster.nodes()) {
    rows.push_back(RowOf(node, rows.size() == 1 && !status.members().empty()));
  }
  absl::PrintF("\n");
  PrintTable(rows);
  for (const Node& node : cluster.nodes()) {
    if (node.member().id() != status.member_id()) PrintProblems(node, status.version());
  }
  for (const v1::LostMember& lost : status.lost_members()) {
    const absl::Duration ago = FromProto(lost.ago()).value_or(absl::ZeroDuration());
    absl::PrintF("LOST     %s, %s ago: %s\n", Quote(lost.member().name()),
                 absl::FormatDuration(absl::Trunc(ago, absl::Seconds(1)) + absl::Seconds(1)),
                 Printable(lost.cause(), 2000));
  }
  if (!cluster.groups().empty() || !status.models().empty()) absl::PrintF("\n");
  for (const v1::ClusterStatus::Group& group : cluster.groups()) PrintGroup(group);
  for (const v1::ModelStatus& model : status.models()) PrintModel(model, cluster);
}

}  // namespace ferry::cli
