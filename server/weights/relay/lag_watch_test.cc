#include "server/weights/relay/lag_watch.h"

#include <string>
#include <vector>

#include "gtest/gtest.h"

namespace ferry::server {
namespace {

// For each window, 'U' for a probe of the upstream node, and 'H' for one of a holder.
std::string Probes(const std::vector<int64_t>& rates, int hops = 0,
                   int64_t missing_bytes = 10'000) {
  LagWatch watch;
  std::string probes;
  for (const int64_t rate : rates)
    probes += ".UH"[static_cast<int>(watch.WantedProbe({rate, rate, missing_bytes, hops}))];
  return probes;
}

TEST(LagWatchTest, ASteadyFeedIsProbedEverMoreSeldom) {
  EXPECT_EQ(Probes({90, 100, 95, 105, 100, 98}), ".UH...");
  EXPECT_EQ(Probes(std::vector<int64_t>(20, 100)), ".UH.......UH........");
}

TEST(LagWatchTest, AFeedThatFallsBehindIsProbedAgain) {
  EXPECT_EQ(Probes({100, 100, 100, 10, 10, 10}), ".UHUH.");
  EXPECT_EQ(Probes({100, 100, 100, 60, 60, 100}), ".UH.U.");
  EXPECT_EQ(Probes({0, 0, 0, 0}), ".UHU");
}

TEST(LagWatchTest, NodesFarFromTheBacklogAndNodesNearTheEndJustWait) {
  EXPECT_EQ(Probes({10, 10, 10}, /*hops=*/1), ".UH");
  EXPECT_EQ(Probes({10, 10, 10}, /*hops=*/2), "...");
  EXPECT_EQ(Probes({10, 10, 10}, /*hops=*/0, /*missing_bytes=*/10), "...");
}

TEST(LagWatchTest, OnlyAClearGainIsWorthLeavingFor) {
  LagWatch watch;
  while (watch.WantedProbe({100, 100, 10'000, 0}) == LagWatch::Probe::kNone) continue;
  EXPECT_FALSE(watch.IsWorthLeaving(140, 50));
  EXPECT_TRUE(watch.IsWorthLeaving(160, 100));
  EXPECT_FALSE(watch.IsWorthLeaving(300, 290));
}

}  // namespace
}  // namespace ferry::server
