#include <array>
#include <sstream>
#include "tests/harness/bytes.h"
#include "tests/harness/cluster.h"
#include "tests/harness/matchers.h"
#include "tests/harness/program.h"
#include "tests/harness/safetensors_file.h"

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
              testing::AllOf(HasSubstr("'a\"b\\x0a'"), HasSubstr("clients  1, with 1 tensor and"),
                             HasSubstr("cpu: 2 KiB used, 1 MiB reserved, limit 1 GiB")));
  EXPECT_THAT(RunFerry({address, "status", "--json"}).output, HasSubstr(R"("name":"a\"b\n")"));

  const Outcome absent = RunFerry({address + "x", "status"});
  EXPECT_EQ(absent.exit_code, 1);
  EXPECT_THAT(absent.output, HasSubstr("no daemon answers"));
}

TEST(FerryTest, TheDemoRunsOnGeneratedWeights) {
  const Outcome outcome = RunFerry({"demo"});
  EXPECT_EQ(outcome.exit_code, 0) << outcome;
  EXPECT_THAT(outcome.output, testing::ContainsRegex("\nall_gather +463\\.[0-9] "));
  EXPECT_THAT(outcome.output, testing::EndsWith("All checks passed.\n"));
}

TEST(FerryTest, TheDemoRunsOnAnAwkwardCheckpoint) {
  // Mixed dtypes, unaligned, with fewer elements than files; random bits bring NaNs and infinities.
  const Bytes data = RandomBytes(60'015, 16);
  const ScratchFolder folder;
  const std::string path =
      folder.Write("-my model's.safetensors",
                   SafetensorsFile(R"({
      "mask": {"dtype": "BOOL", "shape": [3], "data_offsets": [0, 3]},
      "b": {"dtype": "BF16", "shape": [100, 100], "data_offsets": [3, 20003]},
      "h": {"dtype": "F16", "shape": [10000], "data_offsets": [20003, 40003]},
      "f": {"dtype": "F32", "shape": [5001], "data_offsets": [40003, 60007]},
      "none": {"dtype": "F64", "shape": [0], "data_offsets": [60007, 60007]},
      "step": {"dtype": "I64", "shape": [], "data_offsets": [60007, 60015]}})",
                                   {reinterpret_cast<const char*>(data.data()), data.size()}));
  const Outcome outcome = RunFerry({"demo", path});
  EXPECT_EQ(outcome.exit_code, 0) << outcome;
  EXPECT_THAT(outcome.output,
              testing::AllOf(HasSubstr("6 tensors"), HasSubstr("All checks passed")));

  const Outcome refused = RunFerry({"demo", folder.Write("empty", SafetensorsFile("{}", ""))});
  EXPECT_EQ(refused.exit_code, 2);
  EXPECT_THAT(refused.output, HasSubstr("holds no weights"));
}

TEST(FerryTest, BenchPrintsACheckedRowForEachCase) {
  const Outcome outcome = RunFerry({"bench", "reshard", "idle", "intervals", "fp8", "quantize",
                                    "--elements=200000", "--repeats=1"});
  EXPECT_EQ(outcome.exit_code, 0) << outcome;
  for (const char* row : {"set_intervals +bfloat16, 10000 intervals", "E4M3 to float16",
                          "dequantize_fp8 .* blocks"}) {
    EXPECT_THAT(outcome.output, testing::ContainsRegex(std::string(row) + "( +[0-9.]+){5}\n"));
  }
  EXPECT_THAT(outcome.output, testing::ContainsRegex("idle +[0-9.]+ MB resident"));
  EXPECT_THAT(outcome.output, testing::ContainsRegex("gpt2, hf to vllm:tp=2( +[0-9.]+){4}\n"));
  EXPECT_THAT(RunFerry({"bench", "fp9"}).output, HasSubstr("'fp9' is not a benchmark"));
}

TEST(FerryTest, BenchRunsCollectivesOnEveryNodeOfACluster) {
  const std::unique_ptr<LocalCluster> cluster = StartCluster(2);
  const ScratchFolder folder;
  const Outcome outcome = RunFerry({"--address", cluster->addresses()[1], "--token_file",
                                    folder.Write("token", cluster->token()), "bench", "all_gather",
                                    "all_reduce", "reduce_scatter", "broadcast", "all_to_all",
                                    "--min_size=64K", "--size=1M", "--repeats=2"});
  EXPECT_EQ(outcome.exit_code, 0) << outcome;
  EXPECT_THAT(outcome.output, testing::ContainsRegex("ranks 2 to 3 on node .* at unix:"));
  EXPECT_THAT(outcome.output,
              testing::ContainsRegex("size +count +type +time +algbw +busbw +#wrong"));
  std::istringstream lines(outcome.output);
  std::vector<double> factors;
  for (std::string line, type; std::getline(lines, line);) {
    double size = 0, count = 0, time = 0, algbw = 0, busbw = 0, wrong = 1;
    if (!(std::istringstream(line) >> size >> count >> type >> time >> algbw >> busbw >> wrong))
      continue;
    constexpr std::array kFactors = {0.75, 1.5, 0.75, 1.0, 0.75};
    factors.push_back(kFactors.at(factors.size() / 3));
    EXPECT_EQ(wrong, 0) << line;
    EXPECT_NEAR(algbw, size / time / 1e3, 0.01 + algbw / 100) << line;
    EXPECT_NEAR(busbw, algbw * factors.back(), 0.02) << line;
  }
  EXPECT_EQ(factors.size(), 15);
}

TEST(FerryTest, SaysWhyAReshapeIsRefused) {
  const Outcome outcome = RunFerry({"plan", "reshape", "--from", "tp=3", "--to", "tp=2"});
  EXPECT_EQ(outcome.exit_code, 2);
  EXPECT_THAT(outcome.output, HasSubstr("tp: 2 does not divide the source's 3"));
}

}  // namespace
}  // namespace ferry
