// What a coordinator's work costs in a cluster too large for one host's processes. The daemons are
// objects in this process, and node 0's threads are timed. Prints one line of JSON.
#include <malloc.h>

#include <algorithm>
#include <deque>
#include <filesystem>
#include <fstream>
#include <map>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/substitute.h"
#include "absl/time/clock.h"
#include "server/in_process_cluster.h"
#include "server/runtime/log.h"

namespace ferry::server {
namespace {

constexpr int kRanksPerMember = 8;

// In seconds, by thread, since threads come and go.
std::map<std::string, double> CoordinatorTimes() {
  std::map<std::string, double> times;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string name;
    double nanoseconds = 0;
    if (std::ifstream(task.path() / "comm") >> name && name == "node0" &&
        std::ifstream(task.path() / "schedstat") >> nanoseconds) {
      times[task.path()] = nanoseconds / 1e9;
    }
  }
  return times;
}

// The median.
double CostOf(int repeats, absl::FunctionRef<void()> work) {
  std::vector<double> costs(repeats);
  for (double& cost : costs) {
    std::map<std::string, double> before = CoordinatorTimes();
    work();
    for (const auto& [thread, time] : CoordinatorTimes()) cost += time - before[thread];
  }
  std::ranges::sort(costs);
  return costs[repeats / 2];
}

class Job {
 public:
  Job(InProcessCluster& cluster, int member_count) : size_(member_count * kRanksPerMember) {
    for (int rank = 0; rank < size_; ++rank)
      ranks_.emplace_back(cluster[1 + rank / kRanksPerMember]);
  }

  // Each rank has its own part of one tensor, and all are workers of one torchrun launch.
  void Commit() {
    ++version_;
    const auto tensors = OnAll([](int) { return "allocate {dtype: DTYPE_UINT8 shape: 64}"; });
    const auto published = OnAll([&](int rank) {
      const auto layout = FromText<v1::PackedLayout>(absl::Substitute(
          R"(layout {tensors {name: 'w' dtype: DTYPE_UINT8 shape: $0}
                     ranks {buffers {name: 'w' dtype: DTYPE_UINT8 shape: 64}
                            pieces {box {offset: $1 shape: 64} position: 0}}}
             offsets_bytes: 0)",
          64 * size_, 64 * rank));
      return absl::Substitute(
          "publish {model: 'm' version: $0 rank: $1 rank_count: $2 tensor_id: $3 launch: 'job' "
          "process_id: $4 packed_layout: '$5'}",
          version_, rank, size_, tensors[rank].allocate().tensor().id(), rank + 1,
          absl::CEscape(layout.SerializeAsString()));
    });
    OnAll([&](int rank) {
      return absl::Substitute("wait_task {task_id: $0}",
                              published[rank].publish().commit_task_id());
    });
  }

  void LookUp() { Checked(ranks_[0].Start(FromText<v1::Call>("find_version {model: 'm'}")).get()); }

  void FormGroup() {
    ++group_count_;
    OnAll([&](int rank) {
      return absl::Substitute("join_group {name: 'g$2' rank: $0 size: $1 timeout {seconds: 900}}",
                              rank, size_, group_count_);
    });
  }

 private:
  static v1::Result Checked(v1::Result result) {
    if (result.has_error()) throw std::runtime_error(result.error().message());
    return result;
  }

  std::vector<v1::Result> OnAll(absl::FunctionRef<std::string(int rank)> call) {
    std::vector<std::future<v1::Result>> started(size_);
    for (int rank = 0; rank < size_; ++rank)
      started[rank] = ranks_[rank].Start(FromText<v1::Call>(call(rank)));
    std::vector<v1::Result> results(size_);
    for (int rank = 0; rank < size_; ++rank) results[rank] = Checked(started[rank].get());
    return results;
  }

  const int size_;
  std::deque<InProcessClient> ranks_;
  int version_ = 0;
  int group_count_ = 0;
};

ServerOptions Options(absl::Duration peer_timeout) {
  return {.peer_timeout = peer_timeout, .memory_limit = kGiB, .threads = 1};
}

// With the default peer timeout, which sets the heartbeats' rate.
double IdleCost(int member_count) {
  const InProcessCluster cluster(1 + member_count, Options(ServerOptions().peer_timeout));
  return CostOf(1, [] { absl::SleepFor(absl::Seconds(10)); }) / 10;
}

void Measure(int member_count) {
  const double idle = IdleCost(member_count);
  // All members share this host's few cores, so a busy one may be silent for long.
  InProcessCluster cluster(1 + member_count, Options(absl::Minutes(30)));
  Job job(cluster, member_count);
  const double first_commit = CostOf(1, [&] { job.Commit(); });
  const double commit = CostOf(5, [&] { job.Commit(); });
  job.LookUp();
  const double lookup = CostOf(1,
                               [&] {
                                 for (int i = 0; i < 50; ++i) job.LookUp();
                               }) /
                        50;
  const double group = CostOf(3, [&] { job.FormGroup(); });
  absl::PrintF(R"({"idle": %g, "first commit": %g, "commit": %g, "lookup": %g, "group": %g})"
               "\n",
               idle, first_commit, commit, lookup, group);
  std::fflush(stdout);
  std::_Exit(0);  // Ending thousands of clients one by one would take longer than all the rest.
}

}  // namespace
}  // namespace ferry::server

int main(int argc, char** argv) try {
  int member_count = 0;
  if (argc != 2 || !absl::SimpleAtoi(argv[1], &member_count) || member_count < 1) {
    throw std::invalid_argument("usage: large_cluster MEMBER_COUNT");
  }
  ferry::server::ConfigureLog(ferry::server::Severity::kError, ferry::server::LogFormat::kText, "");
  // Or the coordinator's threads would pay for merging the small blocks that all the others free.
  mallopt(M_MXFAST, 0);
  ferry::server::Measure(member_count);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
