// What `ferry` does once its command line has been read. Each prints to standard output.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "client/cpp/client.h"
#include "core/limits.h"
#include "core/status.h"

namespace ferry::cli {

absl::Status RunStatus(const ConnectOptions& connect, bool whole_cluster, bool json);

// Writes the timeline to `path`, or for "-" to standard output.
absl::Status RunTrace(const ConnectOptions& connect, const std::string& path);

// An error if it finds a problem.
absl::Status RunDoctor(const ConnectOptions& connect, bool json);

absl::Status RunPlanReshape(const ConnectOptions& connect, const std::string& from,
                            const std::string& to, bool json);

struct PlanTransferOptions {
  std::string config;  // Only presets need one.
  std::string from;
  std::string to;
  int ranks_per_node = 8;
  bool colocated = false;  // Otherwise the target has nodes of its own.
  std::string dtype;       // Default: the config's.
};
absl::Status RunPlanTransfer(const PlanTransferOptions& options, bool json);

struct ReshardCommand {
  std::string input;
  std::string output;
  std::string from;  // `from` and `config` may be empty.
  std::string config;
  std::string to;
  std::vector<std::string> ignore;
};
absl::Status RunReshard(const ReshardCommand& command);

struct PublishCommand {
  std::string model;
  std::string checkpoint;
  std::optional<int64_t> version;  // Default: one more than the newest.
  std::optional<int> keep;         // Default: the model's own.
  bool take_over = false;          // Fence the model's trainer, as a new run does.
  bool raw = false;                // Ignore any config.
  // These may be empty.
  std::string from;
  std::string config;
  std::string dtype;
};
absl::Status RunPublish(ConnectOptions connect, const PublishCommand& command);

struct ExportCommand {
  std::string model;
  std::string folder;
  VersionRef version;
  std::string to;  // `to` and `config` may be empty.
  std::string config;
  bool raw = false;                 // Write whole tensors, whatever the config says.
  std::vector<std::string> ignore;  // Patterns of the tensors to leave out.
};
absl::Status RunExport(ConnectOptions connect, const ExportCommand& command);

absl::Status RunVersions(const ConnectOptions& connect, const std::string& model, bool json);
absl::Status RunDrop(const ConnectOptions& connect, const std::string& model,
                     std::optional<int64_t> version, bool json);

absl::Status RunTag(const ConnectOptions& connect, const std::string& model, const std::string& tag,
                    const VersionRef& version, bool json);
absl::Status RunUntag(const ConnectOptions& connect, const std::string& model,
                      const std::string& tag);
absl::Status RunRollback(const ConnectOptions& connect, const std::string& model,
                         const VersionRef& version, bool json);

struct ReadersCommand {
  std::string model;
  bool waits = false;  // For the readers to apply the newest version.
  int count = 0;
  std::string timeout = "600s";
};
absl::Status RunReaders(const ConnectOptions& connect, const ReadersCommand& command, bool json);

// With no checkpoint, it generates weights.
absl::Status RunDemo(const std::string& checkpoint);

inline constexpr char kBenchmarkNames[] =
    "plan, reshard, idle, intervals, fp8, quantize, all_gather, all_reduce, reduce_scatter, "
    "broadcast, all_to_all";

struct BenchOptions {
  bool Includes(absl::string_view op) const {
    return ops.empty() || std::ranges::count(ops, op) > 0;
  }

  std::vector<std::string> ops;  // All, if empty.
  int64_t elements = 100'000'000;
  int repeats = 15;
  // For the collectives.
  int64_t min_bytes = kKiB;
  int64_t max_bytes = 64 * kMiB;
  int ranks_per_node = 2;
  bool on_gpus = false;
};
absl::Status RunBench(const ConnectOptions& connect, const BenchOptions& options);

}  // namespace ferry::cli
