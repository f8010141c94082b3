#include "client/cpp/internal/weights/publish_watch.h"

#include <array>
#include <deque>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace ferry::internal {
namespace {

using testing::AllOf;
using testing::HasSubstr;

TEST(PublishWatchTest, OneReportCoversAllFailuresAndKeepsTheFirstsKind) {
  PublishWatch watch;
  watch.Settle(watch.Add("m", 1, /*rank=*/0, 2), MismatchError("a gap", {1}));
  watch.Settle(watch.Add("m", 2, /*rank=*/0, 2), absl::AbortedError("superseded"));
  const absl::Status report = watch.CheckBeforePublish("other", 3);
  EXPECT_TRUE(absl::IsFailedPrecondition(report));
  EXPECT_EQ(RanksAtFault(report), std::vector{1});
  EXPECT_THAT(std::string(report.message()),
              AllOf(HasSubstr("version 3 of 'other' was not published"),
                    HasSubstr("version 1 of 'm' (and 1 more) failed: a gap")));
  EXPECT_EQ(watch.CheckBeforePublish("other", 3), absl::OkStatus());
  EXPECT_EQ(watch.Take(), absl::OkStatus());
}

TEST(PublishWatchTest, AFailureIsLeftForAWaitUntilThatGivesUp) {
  for (const bool has_heard : {false, true}) {
    PublishWatch watch;
    const uint64_t id = watch.Add("m", 1, /*rank=*/0, 1);
    watch.BeginWait(id);
    watch.Settle(id, absl::DataLossError("bad"));
    EXPECT_EQ(watch.CheckBeforePublish("m", 2), absl::OkStatus());
    watch.EndWait(id, has_heard);
    EXPECT_EQ(watch.Take().ok(), has_heard);
  }
}

TEST(PublishWatchTest, AnIgnoredFailureIsNotReportedWheneverItComes) {
  PublishWatch watch;
  const uint64_t early = watch.Add("m", 1, /*rank=*/0, 1);
  const uint64_t late = watch.Add("m", 2, /*rank=*/0, 1);
  watch.Settle(early, absl::DataLossError("bad"));
  watch.Ignore(early);
  watch.Ignore(late);
  watch.Settle(late, absl::DataLossError("bad"));
  EXPECT_EQ(watch.CheckBeforePublish("m", 3), absl::OkStatus());
  EXPECT_EQ(watch.Take(), absl::OkStatus());
}

TEST(PublishWatchTest, ARankThatStaysAwayIsReportedAgain) {
  PublishWatch watch;
  int report_count = 0;
  for (int step = 0; step < 2 * (PublishWatch::kPublishesToCatchUp + 1) + 1; ++step) {
    if (watch.CheckBeforePublish("m", step).ok()) {
      watch.Settle(watch.Add("m", step, /*rank=*/0, 2), TimeoutError("rank 1 is late", {1}));
    } else {
      ++report_count;
    }
  }
  EXPECT_EQ(report_count, 2);
  EXPECT_TRUE(absl::IsDeadlineExceeded(watch.Take()));
}

// Two ranks that catch each error and go on. Rank 1 misses version 0, and each rank hears an
// outcome so many steps late. A version that lacks a rank times out at once, or fails at the next
// commit.
TEST(PublishWatchTest, RanksGetBackInStep) {
  struct Rank {
    PublishWatch watch;
    std::deque<std::pair<int, uint64_t>> pending;  // The step and the id.
  };
  constexpr int kStepCount = 60;
  for (int trial = 0; trial < 32; ++trial) {
    const bool times_out = trial >= 16;
    const std::array lags = {trial % 4, trial / 4 % 4};
    std::array<Rank, 2> ranks;
    std::vector<int> shard_counts(kStepCount);
    for (int step = 0; step < kStepCount; ++step) {
      for (int rank = 0; rank < (step == 0 ? 1 : 2); ++rank) {
        if (!ranks[rank].watch.CheckBeforePublish("m", step).ok()) continue;
        ranks[rank].pending.emplace_back(step, ranks[rank].watch.Add("m", step, rank, 2));
        ++shard_counts[step];
      }
      for (int rank = 0; rank < 2; ++rank) {
        auto& [watch, pending] = ranks[rank];
        int decided = step - lags[rank];
        while (!times_out && decided >= 0 && shard_counts[decided] < 2) --decided;
        const absl::Status failure =
            times_out ? absl::DeadlineExceededError("") : absl::AbortedError("");
        for (; !pending.empty() && pending[0].first <= decided; pending.pop_front()) {
          watch.Settle(pending[0].second,
                       shard_counts[pending[0].first] == 2 ? absl::OkStatus() : failure);
        }
      }
    }
    EXPECT_THAT(std::vector(shard_counts.begin() + 20, shard_counts.end()), testing::Each(2))
        << "trial " << trial;
    for (Rank& rank : ranks) EXPECT_EQ(rank.watch.Take(), absl::OkStatus());
  }
}

}  // namespace
}  // namespace ferry::internal
