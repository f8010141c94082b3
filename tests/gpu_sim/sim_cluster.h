// Daemons of a test's own, whose simulated libraries can be told to fail.
#pragma once

#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "tests/harness/gpu_job.h"
#include "tests/harness/program.h"

namespace ferry {

// False at the deadline.
inline bool Eventually(const std::function<bool()>& condition) {
  for (const absl::Time deadline = Deadline(); absl::Now() < deadline; sched_yield()) {
    if (condition()) return true;
  }
  return false;
}

// Whether the name of anything that a process maps has this text.
inline bool Maps(pid_t process, const std::string& text) {
  std::ostringstream maps;
  const std::ifstream file(absl::StrCat("/proc/", process, "/maps"));
  maps << file.rdbuf();
  return absl::StrContains(maps.str(), text);
}

class SimCluster {
 public:
  // `last_node` are further variables for node 1.
  explicit SimCluster(std::vector<std::string> flags = {}, std::vector<std::string> last_node = {})
      : cluster_(Must(LocalCluster::Start(
            {.nodes = 2,
             .flags = std::move(flags),
             .program = kDaemonProgram,
             .environment = [&](int node) {
               std::vector<std::string> variables = NodeEnvironment(node);
               variables.push_back("GPU_SIM_FAULTS=" + faults_.Path(""));
               if (node == 1) variables.insert(variables.end(), last_node.begin(), last_node.end());
               return variables;
             }}))) {}

  const LocalCluster& operator*() const { return *cluster_; }
  pid_t pid(int node) const { return cluster_->pids()[node]; }

  // README.md lists the faults. One lasts until it is lifted.
  void Tell(int node, const std::string& fault) const { faults_.Write(FileOf(node, fault), ""); }
  bool Meets(int node, const std::string& fault) const {
    return Eventually(
        [&] { return std::filesystem::exists(faults_.Path(FileOf(node, fault) + ".met")); });
  }
  void Lift(int node, const std::string& fault) const {
    for (const char* suffix : {"", ".met"}) {
      std::filesystem::remove(faults_.Path(FileOf(node, fault) + suffix));
    }
  }

  // What the node's driver counts while `body` runs, by name. README.md lists the names.
  std::map<std::string, int> Tally(int node, const std::function<void()>& body) const {
    Tell(node, "tally");
    body();
    std::map<std::string, int> counts;
    std::ifstream file(faults_.Path(FileOf(node, "tally") + ".met"));
    for (std::string name; file >> name;) ++counts[name];
    Lift(node, "tally");
    return counts;
  }

 private:
  std::string FileOf(int node, const std::string& fault) const {
    return absl::StrCat(fault, ".", pid(node));
  }

  ScratchFolder faults_;
  const std::unique_ptr<LocalCluster> cluster_;
};

}  // namespace ferry
