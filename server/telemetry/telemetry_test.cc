#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "server/telemetry/clock_shift.h"
#include "server/telemetry/op_log.h"

namespace ferry::server {
namespace {

TEST(ClockShiftTest, CorrectsOnlyAClockThatMustBeWrong) {
  EXPECT_EQ(ClockShift(1000, 1400, 1500), 0);
  EXPECT_EQ(ClockShift(1000, 9000, 1500), -8000);
  EXPECT_EQ(ClockShift(1000, 300, 1500), 700);
}

TEST(OpLogTest, KeepsTheLastOpsAndAnOldOneThatIsStillOpen) {
  OpLog log;
  const std::string kept(59, 'x');
  const std::string cut_within_a_character = absl::StrCat(kept, "é and more");
  log.Start(log.Open("barrier", ClientId{1}, {cut_within_a_character, 3}, 0));
  for (int i = 0; i < OpLog::kRingSize + 5; ++i) {
    log.Close(log.Open("move", ClientId{1}, {}, i), absl::AbortedError(""));
  }
  const v1::Trace trace = log.Trace();
  ASSERT_EQ(trace.ops_size(), 1 + OpLog::kRingSize);
  EXPECT_EQ(trace.ops(0).subject(), absl::StrCat(kept, "\\xc3..."));
  EXPECT_EQ(trace.ops(0).rank(), 3);
  EXPECT_EQ(trace.ops(0).ended_ns(), 0);
  EXPECT_EQ(trace.ops(1).size_bytes(), 5);
  EXPECT_EQ(trace.ops(1).error(), "PeerLost");
}

}  // namespace
}  // namespace ferry::server
