#include "client/cpp/internal/weights/packing.h"

#include "client/cpp/internal/weights/state_dict.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace ferry::internal {
namespace {

TEST(PackingTest, PerRankPatternsNameTensorsOnce) {
  std::array<float, 4> values = {};
  const auto one = [&](int index) { return Array{&values[index], DType::kFloat32, {1}}; };
  const StateDict state = {{"bn.running_var", one(0), Shard{{2}, {0}}},
                           {"bn.running_var", one(1), Shard{{2}, {1}}},
                           {"bn.weight", one(2)},
                           {"bn.running_mean", one(3)}};
  const std::vector<int> ties = FindTies(state);
  const PublishOptions options = {.per_rank = {"*.running_*"}};
  const absl::StatusOr<Packing> packing = Packing::Of(state, ties, options);
  ASSERT_EQ(packing.status(), absl::OkStatus());
  v1::PackedLayout packed;
  ASSERT_TRUE(packed.ParseFromString(packing->packed_layout));
  EXPECT_THAT(packed.per_rank_tensors(), testing::ElementsAre(0, 2));
  EXPECT_EQ(packed.layout().tensors(2).name(), "bn.running_mean");
  EXPECT_NE(Packing::KeyOf(state, ties, options), Packing::KeyOf(state, ties, {}));
}

}  // namespace
}  // namespace ferry::internal
