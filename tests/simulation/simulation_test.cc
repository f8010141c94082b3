#include "tests/simulation/simulation.h"

#include "gtest/gtest.h"

namespace ferry::simulation {
namespace {

TEST(SimulationTest, FiveThousandFaultsBreakNoRule) {
  std::map<std::string, int64_t> counts;
  for (uint64_t seed = 1; seed <= 5000 / kFaultsPerSeed; ++seed) {
    const Report report = Simulate(seed);
    ASSERT_EQ(report.violation, "") << "./dev simulate --replay --seed " << seed;
    for (const auto& [name, count] : report.counts) counts[name] += count;
  }
  // A cluster that did nothing would break no rule either.
  EXPECT_GT(counts["commits"], 5000);
  EXPECT_GT(counts["fetches"], 5000);
  EXPECT_GT(counts["elections"], 300);
}

TEST(SimulationTest, RelaysNeverWaitInACircleAndAllFinish) {
  std::map<std::string, int64_t> counts;
  for (uint64_t seed = 1; seed <= 5000 / kFaultsPerSeed; ++seed) {
    const Report report = SimulateRelays(seed);
    ASSERT_EQ(report.violation, "") << "./dev simulate --replay --seed " << seed;
    for (const auto& [name, count] : report.counts) counts[name] += count;
  }
  EXPECT_GT(counts["relayed copies"], 2000);
  EXPECT_GT(counts["relays left"], 500);
}

TEST(SimulationTest, ASeedDecidesEveryEvent) {
  EXPECT_EQ(Simulate(7).fingerprint, Simulate(7).fingerprint);
  EXPECT_NE(Simulate(7).fingerprint, Simulate(8).fingerprint);
}

}  // namespace
}  // namespace ferry::simulation
