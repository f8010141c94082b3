#include <future>

#include "tests/harness/cluster.h"
#include "tests/harness/matchers.h"
#include "tests/harness/program.h"

namespace ferry {
namespace {

TEST(ExamplesTest, AllGatherPrintsEveryRank) {
  std::vector<std::future<Outcome>> ranks;
  for (int rank = 0; rank < 3; ++rank) {
    ranks.push_back(std::async(std::launch::async, [rank] {
      return RunProgram({"examples/all_gather", std::to_string(rank), "3"},
                        {"FERRY_ADDRESS=" + SharedCluster().addresses()[rank]});
    }));
  }
  for (auto& rank : ranks) EXPECT_EQ(rank.get().output, "0 1 2\n");
}

}  // namespace
}  // namespace ferry
