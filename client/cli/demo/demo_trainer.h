#pragma once

#include <string>

#include "client/cpp/client.h"

namespace ferry::cli {

// The demo's job has saved eight files, and goes on with four ranks.
inline constexpr Topology kDemoSource = {.pp = 2, .tp = 2, .dp = 2};
inline constexpr Topology kDemoTarget = {.pp = 1, .tp = 2, .dp = 2};
inline constexpr int kDemoRanks = kDemoTarget.pp * kDemoTarget.tp * kDemoTarget.dp;

// One of the demo's trainer processes. Rank 0 prints the table, once all have checked everything.
absl::Status RunDemoTrainer(const ConnectOptions& connect, int rank, const std::string& checkpoint);

}  // namespace ferry::cli
