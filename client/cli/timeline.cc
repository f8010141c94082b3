#include "client/cli/timeline.h"

#include <algorithm>
#include <limits>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "core/limits.h"
#include "core/text.h"
#include "nlohmann/json.hpp"

namespace ferry::cli {
namespace {

using Json = nlohmann::ordered_json;

// An op's span from its start. An op that never started is an instant, at its end.
struct Slice {
  int64_t begin_ns;
  int64_t end_ns;
  const v1::Trace::Op* op;
};

// A thread's name. Ranks sort by number, and before the clients.
using Track = std::tuple<bool, std::string, int, uint64_t>;

std::string NameOf(const Track& track) {
  const auto& [is_client, group, rank, client_id] = track;
  return is_client ? absl::StrFormat("client %016x", client_id)
                   : absl::StrCat("rank ", rank, " of ", group);
}

std::map<Track, std::vector<Slice>> SlicesOf(const v1::Trace& trace) {
  std::map<Track, std::vector<Slice>> tracks;
  for (const v1::Trace::Op& op : trace.ops()) {
    // Thousands may be queued, and would each take a row.
    if (op.started_ns() == 0 && op.ended_ns() == 0) continue;
    const Track track = op.has_rank() ? Track{false, op.subject(), op.rank(), 0}
                                      : Track{true, "", 0, op.client_id()};
    tracks[track].push_back(
        {trace.clock_shift_ns() + (op.started_ns() != 0 ? op.started_ns() : op.ended_ns()),
         trace.clock_shift_ns() + (op.ended_ns() != 0 ? op.ended_ns() : trace.now_ns()), &op});
  }
  return tracks;
}

// Slices of one thread may not overlap, so a track has as many threads as that takes.
std::vector<std::vector<Slice>> SplitIntoRows(std::vector<Slice> slices) {
  std::ranges::sort(slices, {}, &Slice::begin_ns);
  std::vector<std::vector<Slice>> rows;
  for (const Slice& slice : slices) {
    const auto row = std::ranges::find_if(
        rows, [&](const auto& one) { return one.back().end_ns <= slice.begin_ns; });
    (row == rows.end() ? rows.emplace_back() : *row).push_back(slice);
  }
  return rows;
}

Json EventOf(const Slice& slice, int64_t origin_ns, const Lateness& lateness) {
  const v1::Trace::Op& op = *slice.op;
  const auto microseconds = [](int64_t ns) { return static_cast<double>(ns) / 1e3; };
  std::string name = op.name();
  Json details = {{"bytes", op.size_bytes()}, {"client", absl::StrFormat("%016x", op.client_id())}};
  if (op.started_ns() != 0) details["queued_us"] = microseconds(op.started_ns() - op.accepted_ns());
  if (op.has_sequence()) details["sequence"] = op.sequence();
  if (!op.has_rank() && !op.subject().empty()) details["model"] = op.subject();
  if (const auto late = lateness.delay_ns.find(&op); late != lateness.delay_ns.end()) {
    details["came_last_by_us"] = microseconds(late->second);
  }
  if (!op.error().empty()) name += " (" + op.error() + ")";
  if (op.ended_ns() == 0) name += " (unfinished)";
  return {{"ph", "X"},
          {"name", name},
          {"ts", microseconds(slice.begin_ns - origin_ns)},
          {"dur", microseconds(slice.end_ns - slice.begin_ns)},
          {"args", details}};
}

Json Naming(const char* kind, const std::string& name) {
  return {{"ph", "M"}, {"name", kind}, {"args", {{"name", Printable(name, 2 * kMaxNameBytes)}}}};
}

}  // namespace

void WriteTimeline(const std::vector<NodeTrace>& nodes, const Lateness& lateness,
                   std::ostream& out) {
  int64_t origin_ns = std::numeric_limits<int64_t>::max();
  for (const auto& [name, trace] : nodes) {
    const int64_t first = trace.ops().empty() ? trace.now_ns() : trace.ops(0).accepted_ns();
    origin_ns = std::min(origin_ns, first + trace.clock_shift_ns());
  }
  const char* separator = "\n";
  int process = 0;
  int thread = 0;  // Never a process's number, or Perfetto would take it for the main thread.
  const auto write = [&](Json event) {
    event["pid"] = process;
    event["tid"] = thread;
    out << std::exchange(separator, ",\n") << event.dump();
  };
  out << R"({"otherData": {"origin_unix_ns": )" << origin_ns << R"(}, "traceEvents": [)";
  for (const auto& [name, trace] : nodes) {
    process = ++thread;
    write(Naming("process_name", name));
    for (auto& [track, slices] : SlicesOf(trace)) {
      for (const std::vector<Slice>& row : SplitIntoRows(std::move(slices))) {
        ++thread;
        write(Naming("thread_name", NameOf(track)));
        for (const Slice& slice : row) write(EventOf(slice, origin_ns, lateness));
      }
    }
  }
  out << "\n]}\n";
}

}  // namespace ferry::cli
