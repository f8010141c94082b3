#include "tests/harness/trainer.h"

#include <sstream>

#include "absl/strings/str_cat.h"
#include "tests/harness/matchers.h"

namespace ferry {

Trainer::Trainer(const ConnectOptions& options, const std::string& device)
    : process_(Must(
          Subprocess::Start({"tests/harness/trainer_main", options.address, options.token, device},
                            {.environment = WithLinkVariables()}))) {}

void Trainer::Join(const std::string& name, int rank, int size, const std::string& backend) {
  Send(absl::StrCat("join ", name, " ", rank, " ", size, " ", backend));
}

void Trainer::AllGather(const GatherCase& gather) {
  Send(absl::StrFormat("gather %d %d %d %d %d %s", static_cast<int>(gather.dtype),
                       static_cast<int>(gather.output), gather.sync_op, gather.use_calc_stream,
                       gather.seed, absl::StrJoin(gather.shape, " ")));
}

void Trainer::HoldMemory(int64_t bytes) { Send(absl::StrCat("hold ", bytes)); }

void Trainer::Send(const std::string& command) { Must(process_->WriteLine(command)); }

absl::Status Trainer::Result() {
  std::istringstream line(Must(process_->ReadLine(Deadline())));
  int code = 0;
  size_t rank_count = 0;
  line >> code >> rank_count;
  std::vector<int> ranks(rank_count);
  for (int& rank : ranks) line >> rank;
  std::string message;
  std::getline(line >> std::ws, message);
  return WithRanksAtFault({static_cast<absl::StatusCode>(code), message}, ranks);
}

std::string NewGroupName() {
  static int count = 0;
  return absl::StrCat("group", count++);
}

std::vector<Trainer> StartGroup(const LocalCluster& cluster, const std::vector<int>& nodes,
                                Access access) {
  std::vector<Place> places;
  for (const int node : nodes) places.push_back({node});
  return StartGroup(cluster, places, access, "auto");
}

std::vector<Trainer> StartGroup(const LocalCluster& cluster, const std::vector<Place>& places,
                                Access access, const std::string& backend) {
  const std::string name = NewGroupName();
  std::vector<Trainer> trainers;
  for (const Place& place : places) {
    const int rank = static_cast<int>(trainers.size());
    trainers.emplace_back(OptionsFor(cluster, place.node, access), place.Device(access))
        .Join(name, rank, static_cast<int>(places.size()), backend);
  }
  for (Trainer& trainer : trainers) Must(trainer.Result());
  return trainers;
}

}  // namespace ferry
