#include "server/weights/common/drop_log.h"

#include "gtest/gtest.h"

namespace ferry::server {
namespace {

// It lists the version whose id is its serial.
v1::Drop DropAt(uint64_t serial, bool missed_a_holder = false) {
  v1::Drop drop;
  drop.set_model("m");
  drop.set_serial(serial);
  drop.add_version_ids(serial);
  drop.set_missed_a_holder(missed_a_holder);
  return drop;
}

TEST(DropLogTest, ADropCoversOnlyEarlierVersionsOfItsModelAndLabel) {
  v1::Drop drop = DropAt(10);
  drop.set_version(7);
  DropLog log;
  EXPECT_TRUE(log.Add(drop));
  EXPECT_FALSE(log.Add(drop));
  EXPECT_TRUE(log.Covers({"", "m"}, 7, 9));
  EXPECT_FALSE(log.Covers({"", "m"}, 7, 11));
  EXPECT_FALSE(log.Covers({"", "m"}, 8, 9));
  EXPECT_FALSE(log.Covers({"other", "m"}, 7, 9));
}

TEST(DropLogTest, OrdinaryDropsDoNotPushOutOneThatMissedAHolder) {
  DropLog log;
  log.Add(DropAt(1, /*missed_a_holder=*/true));
  for (uint64_t serial = 2; serial < 3 + DropLog::kCapacity; ++serial) log.Add(DropAt(serial));
  EXPECT_TRUE(log.Lists(VersionId{1}));
  EXPECT_FALSE(log.Lists(VersionId{2}));
  EXPECT_TRUE(log.Lists(VersionId{3}));
  EXPECT_FALSE(log.Add(DropAt(2))) << "or daemons would pass it back and forth";
}

}  // namespace
}  // namespace ferry::server
