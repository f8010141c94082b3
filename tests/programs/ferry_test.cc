#include "tests/harness/cluster.h"
#include "tests/harness/matchers.h"
#include "tests/harness/program.h"

namespace ferry {
namespace {

using testing::HasSubstr;

TEST(FerryTest, PlansAReshapeWithOrWithoutADaemon) {
  const Outcome table = RunFerry({"plan", "reshape", "--from", "pp=2,tp=2,dp=2", "--to", "tp=2"});
  EXPECT_EQ(table.exit_code, 0) << table;
  EXPECT_THAT(table.output, HasSubstr("   0   0   1  1 5 3 7\n"));

  EXPECT_EQ(RunFerry({"--address", SharedCluster().addresses()[0], "plan", "reshape",
                      "--from=pp=2,tp=2,dp=2", "--to=tp=2", "--json"})
                .output,
            "[[[[0,4,2,6],[1,5,3,7]]]]\n");
}

TEST(FerryTest, SaysWhyAReshapeIsRefused) {
  const Outcome outcome = RunFerry({"plan", "reshape", "--from", "tp=3", "--to", "tp=2"});
  EXPECT_EQ(outcome.exit_code, 2);
  EXPECT_THAT(outcome.output, HasSubstr("tp: 2 does not divide the source's 3"));
}

}  // namespace
}  // namespace ferry
