#include "server/weights/relay/lag_watch.h"

#include <string>
#include <vector>

#include "gtest/gtest.h"

namespace ferry::server {
namespace {

// A 'P' for each window that ends with a probe.
std::string Probes(const std::vector<int64_t>& rates, int hops = 0,
                   int64_t missing_bytes = 10'000) {
  LagWatch watch;
  std::string probes;
  for (const int64_t rate : rates)
    probes += watch.WantsProbe({rate, rate, missing_bytes, hops}) ? 'P' : '.';
  return probes;
}

TEST(LagWatchTest, ASteadyFeedIsProbedOnce) {
  EXPECT_EQ(Probes({90, 100, 95, 105, 100, 98}), ".P....");
}

TEST(LagWatchTest, AFeedThatFallsBehindIsProbedAgain) {
  EXPECT_EQ(Probes({100, 100, 100, 10, 10}), ".P.P.");
  EXPECT_EQ(Probes({100, 100, 60, 60, 60}), ".P.P.");
  EXPECT_EQ(Probes({0, 0, 0, 0}), ".PPP");
}

TEST(LagWatchTest, NodesFarFromTheBacklogAndNodesNearTheEndJustWait) {
  EXPECT_EQ(Probes({10, 10, 10}, /*hops=*/1), ".P.");
  EXPECT_EQ(Probes({10, 10, 10}, /*hops=*/2), "...");
  EXPECT_EQ(Probes({10, 10, 10}, /*hops=*/0, /*missing_bytes=*/10), "...");
}

TEST(LagWatchTest, OnlyAClearGainIsWorthLeavingFor) {
  LagWatch watch;
  while (!watch.WantsProbe({100, 100, 10'000, 0})) continue;
  EXPECT_FALSE(watch.IsWorthLeaving(140));
  EXPECT_TRUE(watch.IsWorthLeaving(160));
}

}  // namespace
}  // namespace ferry::server
