#include <cstdio>
#include <filesystem>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cli/commands.h"
#include "client/cli/demo/demo_trainer.h"
#include "client/cli/demo/demo_weights.h"
#include "client/cpp/local_cluster.h"
#include "core/os/subprocess.h"
#include "core/text.h"

namespace ferry::cli {
namespace {

constexpr int kNodeCount = 2;

// Before any process is started, so that a bad file is reported once.
absl::Status DescribeWeights(const std::string& checkpoint) {
  FERRY_ASSIGN_OR_RETURN(const Checkpoint weights, LoadDemoWeights(checkpoint));
  int64_t count = 0;
  size_t bytes = 0;
  std::set<absl::string_view> dtypes;
  for (const NamedTensor& tensor : weights.tensors) {
    count += ElementCount(tensor.shape);
    bytes += tensor.bytes.size();
    dtypes.insert(NameOf(tensor.dtype));
  }
  if (count == 0) {
    return InvalidArgument("%s holds no weights; give a model's file", Quote(checkpoint));
  }
  absl::PrintF("weights  %s: %d tensors, %.1f million values, %.1f MB of %s\n",
               checkpoint.empty() ? "generated" : Quote(checkpoint), weights.tensors.size(),
               static_cast<double>(count) / 1e6, static_cast<double>(bytes) / 1e6,
               absl::StrJoin(dtypes, " and "));
  return absl::OkStatus();
}

}  // namespace

absl::Status RunDemo(const std::string& checkpoint) {
  FERRY_RETURN_IF_ERROR(DescribeWeights(checkpoint));
  FERRY_ASSIGN_OR_RETURN(const std::string program, OwnExecutable());
  FERRY_ASSIGN_OR_RETURN(const auto cluster, LocalCluster::Start({.nodes = kNodeCount}));
  absl::PrintF("cluster  %d daemons, %d trainer processes, reshaping %s to %s\n\n", kNodeCount,
               kDemoRanks, kDemoSource.ToString(), kDemoTarget.ToString());
  std::fflush(stdout);

  std::vector<std::unique_ptr<Subprocess>> trainers;
  for (int rank = 0; rank < kDemoRanks; ++rank) {
    std::vector<std::string> command = {program, "--address",
                                        cluster->addresses()[rank * kNodeCount / kDemoRanks],
                                        "demo", absl::StrCat("--trainer_rank=", rank)};
    if (!checkpoint.empty()) command.push_back(std::filesystem::absolute(checkpoint));
    FERRY_ASSIGN_OR_RETURN(trainers.emplace_back(), Subprocess::Start(command));
  }
  // Every call that they make has a deadline, and one that fails takes the others with it.
  FERRY_ASSIGN_OR_RETURN(const std::string table, trainers[0]->ReadAll(absl::InfiniteFuture()));
  absl::Status outcome;
  for (int rank = 0; rank < kDemoRanks; ++rank) {
    FERRY_ASSIGN_OR_RETURN(const int exit_code, trainers[rank]->Wait(absl::InfiniteFuture()));
    if (exit_code != 0) {
      outcome.Update(
          absl::AbortedError(absl::StrFormat("trainer %d exited with %d", rank, exit_code)));
    }
  }
  if (outcome.ok()) absl::PrintF("%sAll checks passed.\n", table);
  return outcome;
}

}  // namespace ferry::cli
