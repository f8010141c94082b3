#include "tests/conformance/conformance.h"

namespace ferry {
namespace {

using ReshapeTest = ConformanceTest;
FERRY_CONFORMANCE_SUITE(ReshapeTest);

TEST_P(ReshapeTest, GivesDeepSpeedsOwnCases) {
  const auto expect = [&](Topology target, const ReshapeMap& expected) {
    EXPECT_TRUE(Must(client_.CanReshape({2, 2, 2}, target)));
    EXPECT_EQ(Must(client_.PlanReshape({2, 2, 2}, target)), expected) << target.ToString();
  };
  expect({1, 1, 1}, {{{{0, 4, 1, 5, 2, 6, 3, 7}}}});
  expect({1, 2, 1}, {{{{0, 4, 2, 6}, {1, 5, 3, 7}}}});
  expect({1, 2, 2}, {{{{0, 4}, {1, 5}}}, {{{2, 6}, {3, 7}}}});
  expect({2, 1, 1}, {{{{0, 4, 1, 5}}, {{2, 6, 3, 7}}}});
}

TEST_P(ReshapeTest, CanReshapeExactlyWhenThePlanSucceeds) {
  for (int pp = 0; pp <= 4; ++pp) {
    for (int tp = 0; tp <= 3; ++tp) {
      for (int dp = 0; dp <= 4; ++dp) {
        EXPECT_EQ(Must(client_.CanReshape({3, 2, 3}, {pp, tp, dp})),
                  client_.PlanReshape({3, 2, 3}, {pp, tp, dp}).ok());
      }
    }
  }
  EXPECT_THAT(client_.PlanReshape({3, 2, 1}, {2, 1, 1}), IsInvalid("pp: 2 does not divide"));
}

}  // namespace
}  // namespace ferry
