#include "core/wire.h"

#include "gtest/gtest.h"

namespace ferry {
namespace {

TEST(WireTest, AnErrorKeepsItsRanksAndItsReasonThoughItsMessageIsCut) {
  const absl::Status error =
      WithReason(WithRanksAtFault(absl::UnavailableError("gone"), {3, 5}), Reason::kShardGone);
  const absl::Status arrived = FromProto(ToProto(Annotate(error, std::string(10000, 'x'))));
  EXPECT_EQ(arrived.code(), absl::StatusCode::kUnavailable);
  EXPECT_EQ(RanksAtFault(arrived), std::vector({3, 5}));
  EXPECT_EQ(ReasonOf(arrived), Reason::kShardGone);
  EXPECT_EQ(ToProto(error).reason(), v1::Error::REASON_SHARD_GONE);
}

TEST(WireTest, AMessageGivesNoReason) {
  const absl::Status error = absl::UnavailableError("it no longer has its shard");
  EXPECT_EQ(ReasonOf(FromProto(ToProto(error))), Reason::kNone);
}

}  // namespace
}  // namespace ferry
