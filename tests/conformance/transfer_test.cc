#include "tests/conformance/conformance.h"
#include "tests/harness/random_layouts.h"

namespace ferry {
namespace {

using TransferTest = ConformanceTest;
FERRY_CONFORMANCE_SUITE(TransferTest);

using Contents = decltype(FilledLayout::contents);

Contents Blank(Contents contents) {
  for (auto& rank : contents) {
    for (auto& buffer : rank) std::ranges::fill(buffer, kPadding);
  }
  return contents;
}

TEST_P(TransferTest, TheDaemonsPlansRunOnTheIntervalAndStridedKernels) {
  for (int seed = 0; seed < 5; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const std::vector<TensorSpec> tensors = {{"w", DType::kInt32, {2, 5, 6}}};
    FilledLayout source = RandomLayout(tensors, /*complete=*/true, random);
    const FilledLayout target = RandomLayout(tensors, /*complete=*/false, random);
    const TransferPlan plan = Must(client_.PlanTransfer(source.layout, target.layout));
    ASSERT_TRUE(Must(client_.PlanTransfer(source.layout, target.layout, plan.back().node)) ==
                TransferPlan{plan.back()});

    Contents by_intervals = Blank(target.contents);
    Contents by_strides = by_intervals;
    for (const NodePlan& node : plan) {
      for (const auto& [tensor, box, from, places] : node.transfers) {
        std::vector<int32_t>& given = source.contents[from.rank][from.buffer];
        const Tensor packed = Must(
            client_.SliceIntervals(Upload(client_, given, DType::kInt32), IntervalsOf(box, from)));
        for (const BufferPlace& to : places) {
          const Tensor buffer = Upload(client_, by_intervals[to.rank][to.buffer], DType::kInt32);
          Must(client_.SetIntervals(packed, buffer, IntervalsOf(box, to)));
          by_intervals[to.rank][to.buffer] = Values<int32_t>(buffer);
          Must(client_.Copy(ViewOf(box, from, given.data(), DType::kInt32),
                            ViewOf(box, to, by_strides[to.rank][to.buffer].data(), DType::kInt32)));
        }
      }
    }
    EXPECT_EQ(by_intervals, target.contents);
    EXPECT_EQ(by_strides, target.contents);
  }
}

TEST_P(TransferTest, AGapIsRefusedByName) {
  const TensorSpec weight = {"w", DType::kFloat32, {8}};
  const auto holding = [&](int64_t count) {
    return Layout{{weight}, {{0, {weight}, {{.box = {{0}, {count}}, .position = {0}}}}}};
  };
  EXPECT_THAT(client_.PlanTransfer(holding(5), holding(8)), IsInvalid("rank 0 wants [5:8] of 'w'"));
}

}  // namespace
}  // namespace ferry
