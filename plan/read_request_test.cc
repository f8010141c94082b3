#include "plan/read_request.h"

#include "tests/harness/matchers.h"

namespace ferry {
namespace {

Tile ByteTile(int64_t offset, int64_t size, bool is_in_place = false) {
  return {.from = {offset, 0, 1}, .shape = {1, size}, .is_in_place = is_in_place};
}

TEST(ReadRequestTest, ATileInPlaceHasAParcelToItself) {
  const ReadRequest made = Must(ReadRequest::Make(
      {ByteTile(0, 3), ByteTile(8, 4), ByteTile(64, 10, true), ByteTile(80, 2)}, 1024));
  const ReadRequest parsed = Must(ReadRequest::Parse(made.Serialize()));
  std::vector<size_t> ends;
  for (const ReadRequest::Parcel& parcel : parsed.parcels) ends.push_back(parcel.end_tile);
  EXPECT_THAT(ends, testing::ElementsAre(2, 3, 4));
  EXPECT_EQ(parsed.parcels[1].size, 10);
}

TEST(ReadRequestTest, ATileInPlaceMustHaveAnEvenSize) {
  EXPECT_THAT(ReadRequest::Make({ByteTile(0, 3, true)}, 1024), IsInvalid("malformed"));
}

TEST(ReadPlanTest, KeepsItsStepsAndRefusesThemOutOfOrder) {
  ReadPlan plan = {{{ByteTile(5, 7), {64, 0, 1}}, {ByteTile(0, 2), {128, 0, 3}}}, {64}};
  const ReadPlan parsed = Must(ReadPlan::Parse(plan.Serialize()));
  ASSERT_EQ(parsed.steps.size(), 2);
  EXPECT_EQ(parsed.steps[0].tile.from.offset, 5);
  EXPECT_EQ(parsed.steps[1].to.column_stride, 3);
  EXPECT_EQ(parsed.padded_offsets, plan.padded_offsets);
  std::swap(plan.steps[0], plan.steps[1]);
  EXPECT_THAT(ReadPlan::Parse(plan.Serialize()), IsInvalid("malformed"));
}

}  // namespace
}  // namespace ferry
