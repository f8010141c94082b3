// What `ferry` does once its command line has been read. Each prints to standard output.
#pragma once

#include <string>
#include <vector>

#include "client/cpp/client.h"
#include "core/limits.h"
#include "core/status.h"

namespace ferry::cli {

absl::Status RunStatus(const ConnectOptions& connect, bool json);

// An error if it finds a problem.
absl::Status RunDoctor(const ConnectOptions& connect, bool json);

absl::Status RunPlanReshape(const ConnectOptions& connect, const std::string& from,
                            const std::string& to, bool json);

// With no checkpoint, it generates weights.
absl::Status RunDemo(const std::string& checkpoint);

struct BenchOptions {
  std::vector<std::string> ops;  // All, if empty.
  int64_t elements = 100'000'000;
  int64_t gather_bytes = 64 * kMiB;
  int repeats = 15;
};
absl::Status RunBench(const ConnectOptions& connect, const BenchOptions& options);

}  // namespace ferry::cli
