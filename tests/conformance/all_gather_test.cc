// all_gather's results, with a real process for each rank.
#include "core/limits.h"
#include "tests/conformance/conformance.h"
#include "tests/harness/trainer.h"

namespace ferry {
namespace {

class AllGatherTest : public ConformanceTest {
 protected:
  // `nodes` gives each rank's daemon.
  void ExpectGathers(const std::vector<int>& nodes, const std::vector<GatherCase>& cases) {
    for (const std::string& backend : TestBackends()) {
      SCOPED_TRACE(backend);
      if (const auto places = PlaceRanks(nodes, backend)) {
        ExpectGathers(StartGroup(SharedCluster(), *places, GetParam(), backend), nodes, cases);
      }
    }
  }

  void ExpectGathers(std::vector<Trainer> trainers, const std::vector<int>& nodes,
                     std::vector<GatherCase> cases) {
    for (int seed = 10; GatherCase & gather : cases) {
      gather.seed = std::exchange(seed, seed + 100);
      for (Trainer& trainer : trainers) trainer.AllGather(gather);
      for (Trainer& trainer : trainers) {
        ASSERT_EQ(trainer.Result(), absl::OkStatus())
            << FormatTensor(gather.dtype, gather.shape) << " on nodes " << absl::StrJoin(nodes, ",")
            << ", output " << static_cast<int>(gather.output) << ", sync_op " << gather.sync_op
            << ", use_calc_stream " << gather.use_calc_stream;
      }
    }
  }

  // Each output, with each legal pair of flags.
  static std::vector<GatherCase> AllForms(const std::vector<Shape>& shapes) {
    std::vector<GatherCase> cases;
    for (const Shape& shape : shapes) {
      for (const Output output : {Output::kEmptyList, Output::kSizedList, Output::kOneTensor}) {
        for (const auto& [sync_op, calc] : {std::pair{true, false}, {false, false}, {true, true}}) {
          cases.push_back({shape, DType::kFloat32, output, sync_op, calc});
        }
      }
    }
    return cases;
  }
};
FERRY_CONFORMANCE_SUITE(AllGatherTest);

const std::vector<std::vector<int>> kPairs = {{0, 0}, {1, 0}};
const std::vector<std::vector<int>> kSpreads = {
    {1},          {0, 0, 0},       {1, 2, 1},       {2, 0, 1},
    {0, 1, 1, 0}, {2, 2, 2, 2, 2}, {0, 1, 0, 0, 1}, {1, 0, 2, 1, 1}};

TEST_P(AllGatherTest, TwoRanksInEveryForm) {
  for (const auto& nodes : kPairs) ExpectGathers(nodes, AllForms({{100, 200}}));
}

TEST_P(AllGatherTest, RanksSpreadUnevenlyInAnyOrder) {
  // The second shape is past the size at which Gloo's algorithm changes. On GPUs, which have three
  // backends to run, larger ones are left to LargeTensors.
  std::vector<Shape> shapes = {{7}, {100, 200}};
  if (!OnGpus()) shapes.push_back({300'001});
  for (const auto& nodes : kSpreads) ExpectGathers(nodes, AllForms(shapes));
}

TEST_P(AllGatherTest, ScalarsAndEmptyTensors) {
  for (const auto& nodes : kPairs) ExpectGathers(nodes, AllForms({{}, {0}, {1, 0, 2}}));
}

TEST_P(AllGatherTest, EveryDType) {
  std::vector<GatherCase> cases;
  for (const DType dtype : AllDTypes()) {
    cases.push_back({{3, 11}, dtype, Output::kEmptyList});
    cases.push_back({{131'101}, dtype, Output::kOneTensor});
  }
  for (const auto& nodes : kPairs) ExpectGathers(nodes, cases);
}

TEST_P(AllGatherTest, LargeTensors) {
  for (const auto& nodes : kPairs) {
    ExpectGathers(nodes, {{{FullSize() ? 100'000'000 : 3 * kMiB + 1}}});
  }
}

}  // namespace
}  // namespace ferry
