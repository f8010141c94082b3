#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <fstream>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "client/cli/commands.h"
#include "client/cli/counted.h"
#include "client/cli/timeline.h"
#include "core/text.h"

namespace ferry::cli {
namespace {

// A daemon that is stuck is left out, since the others' ops show who waited for it.
absl::StatusOr<std::vector<NodeTrace>> Collect(const Client& client) {
  FERRY_ASSIGN_OR_RETURN(const v1::NodeStatus status, client.GetStatus(/*whole_cluster=*/true));
  if (!status.coordinator_error().empty()) {
    absl::FPrintF(stderr, "some nodes may be missing: %s\n", status.coordinator_error());
  }
  std::vector<NodeTrace> nodes;
  for (const v1::ClusterStatus::Node& node : status.cluster().nodes()) {
    absl::StatusOr<v1::Trace> trace = absl::UnavailableError(node.error());
    if (node.has_status()) trace = client.GetTrace(node.member().id());
    if (trace.ok()) {
      nodes.push_back({node.member().name(), *std::move(trace)});
    } else {
      absl::FPrintF(stderr, "left out %s: %s\n", Quote(node.member().name()),
                    trace.status().message());
    }
  }
  return nodes;
}

absl::Status Save(const std::vector<NodeTrace>& nodes, const Lateness& lateness,
                  const std::string& path) {
  if (path == "-") {
    WriteTimeline(nodes, lateness, std::cout);
    return std::cout.flush() ? absl::OkStatus() : ErrnoError("cannot write to standard output");
  }
  // A file appears whole or not at all. A device, a pipe or a link must not be replaced.
  std::error_code ignored;
  const auto there = std::filesystem::symlink_status(path, ignored);
  const bool in_place = exists(there) && !is_regular_file(there);
  const std::string draft = in_place ? path : absl::StrCat(path, ".", getpid());
  std::ofstream file(draft);
  if (file) WriteTimeline(nodes, lateness, file);
  if (file) file.close();
  if (file && (in_place || std::rename(draft.c_str(), path.c_str()) == 0)) return absl::OkStatus();
  const absl::Status error = ErrnoError("cannot write " + Quote(path));
  if (!in_place) unlink(draft.c_str());
  return InvalidArgument("%s; choose another --output", error.message());
}

}  // namespace

absl::Status RunTrace(const ConnectOptions& connect, const std::string& path) {
  FERRY_ASSIGN_OR_RETURN(const Client client, Client::Connect(connect));
  FERRY_ASSIGN_OR_RETURN(const std::vector<NodeTrace> nodes, Collect(client));
  const Lateness lateness = MeasureLateness(nodes);
  FERRY_RETURN_IF_ERROR(Save(nodes, lateness, path));

  std::FILE* const summary = path == "-" ? stderr : stdout;
  if (path != "-") {
    absl::PrintF("wrote %s, with %s; open it in Perfetto\n", Quote(path),
                 Counted(std::ssize(nodes), "node"));
  }
  constexpr size_t kMostShown = 5;
  for (const Straggler& late : absl::MakeConstSpan(lateness.stragglers).subspan(0, kMostShown)) {
    absl::FPrintF(summary,
                  "rank %d of %s, on %s, came last to %d of %d collectives, by %.3f s in all\n",
                  late.rank, late.group, Quote(late.node), late.last_count, late.collective_count,
                  static_cast<double>(late.delay_ns) / 1e9);
  }
  return absl::OkStatus();
}

}  // namespace ferry::cli
