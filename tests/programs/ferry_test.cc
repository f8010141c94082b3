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

TEST(FerryTest, ShowsStatusAsTextAndAsJson) {
  const auto cluster = StartCluster(1, {"--node_name=a\"b\n", "--memory_limit=1G"});
  const Tensor tensor = Must(Connect(*cluster).Zeros({512}, DType::kFloat32));
  const std::string address = "--address=" + cluster->addresses()[0];
  EXPECT_THAT(RunFerry({address, "status"}).output,
              testing::AllOf(HasSubstr("'a\"b\\x0a'"), HasSubstr("clients  1, with 1 tensors"),
                             HasSubstr("cpu: 2 KiB used, 1 MiB reserved, limit 1 GiB")));
  EXPECT_THAT(RunFerry({address, "status", "--json"}).output, HasSubstr(R"("name":"a\"b\n")"));

  const Outcome absent = RunFerry({address + "x", "status"});
  EXPECT_EQ(absent.exit_code, 1);
  EXPECT_THAT(absent.output, HasSubstr("no daemon answers"));
}

TEST(FerryTest, SaysWhyAReshapeIsRefused) {
  const Outcome outcome = RunFerry({"plan", "reshape", "--from", "tp=3", "--to", "tp=2"});
  EXPECT_EQ(outcome.exit_code, 2);
  EXPECT_THAT(outcome.output, HasSubstr("tp: 2 does not divide the source's 3"));
}

}  // namespace
}  // namespace ferry
