// Real trainer processes, which a test drives, and may stop or kill.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/os/subprocess.h"
#include "tests/harness/cluster.h"
#include "tests/harness/gather_case.h"

namespace ferry {

// Each command returns at once. Result() gives their outcomes, in order.
class Trainer {
 public:
  explicit Trainer(const ConnectOptions& options, const std::string& device = "cpu");

  void Join(const std::string& name, int rank, int size, const std::string& backend = "auto");
  void AllGather(const GatherCase& gather);
  void Barrier() { Send("barrier"); }
  void Leave() { Send("leave"); }
  void HoldMemory(int64_t bytes);

  // Forks a child that has all its sockets, and lives until this object is destroyed. The outcome
  // is that of the child's attempt to use the client.
  void Fork() { Send("fork"); }

  absl::Status Result();

  Subprocess& process() { return *process_; }

 private:
  void Send(const std::string& command);

  std::unique_ptr<Subprocess> process_;
};

// A name that no other group of this test binary has.
std::string NewGroupName();

// One trainer for each entry of `nodes`, by rank, all in a new group.
std::vector<Trainer> StartGroup(const LocalCluster& cluster, const std::vector<int>& nodes,
                                Access access = Access::kLocal);
std::vector<Trainer> StartGroup(const LocalCluster& cluster, const std::vector<Place>& places,
                                Access access, const std::string& backend);

}  // namespace ferry
