#include "server/weights/common/mark_log.h"

#include <algorithm>
#include <random>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace ferry::server {
namespace {

v1::Mark NewMark(uint64_t serial, uint64_t version_id, const std::string& tag,
                 uint64_t removed_serial = 0, const std::string& model = "m") {
  v1::Mark mark;
  mark.set_model(model);
  mark.set_serial(serial);
  mark.set_version_id(version_id);
  mark.set_tag(tag);
  mark.set_removed_serial(removed_serial);
  return mark;
}

std::vector<uint64_t> SerialsIn(const MarkLog& log, const std::string& model = "m") {
  std::vector<uint64_t> serials;
  for (const v1::Mark& mark : log.Of({"", model})) serials.push_back(mark.serial());
  return serials;
}

TEST(MarkLogTest, AnyOrderGivesTheSameMarks) {
  std::vector marks = {NewMark(1, 7, "best"), NewMark(1, 7, "best", 4), NewMark(2, 8, "best"),
                       NewMark(3, 9, "best"), NewMark(5, 7, ""),        NewMark(6, 7, "x", 0, "n")};
  std::mt19937 random(1);
  for (int round = 0; round < 50; ++round) {
    std::ranges::shuffle(marks, random);
    MarkLog log;
    for (const v1::Mark& mark : marks) log.Add(mark);
    EXPECT_THAT(SerialsIn(log), testing::ElementsAre(2, 3, 5));
    EXPECT_EQ(log.tag_count(), 3);
    for (const v1::Mark& mark : marks) EXPECT_FALSE(log.Add(mark));
  }
}

TEST(MarkLogTest, RemovalsAndRollbacksAreBoundedAndTagsAreNot) {
  MarkLog log;
  log.Add(NewMark(1, 7, "best"));
  log.Add(NewMark(2, 7, "", 0, "quiet"));
  for (uint64_t serial = 10; serial < 3000; ++serial) {
    log.Add(NewMark(serial, serial, "", serial % 2 == 0 ? serial : 0));
  }
  v1::StoredMarks all;
  log.CopyTo(*all.mutable_marks());
  EXPECT_EQ(all.marks_size(), 2 + MarkLog::kMostRemovals + MarkLog::kMostRollbacksOfAModel);
  EXPECT_EQ(SerialsIn(log).front(), 1);
  EXPECT_EQ(SerialsIn(log).back(), 2999);
  EXPECT_THAT(SerialsIn(log, "quiet"), testing::ElementsAre(2));
  EXPECT_FALSE(log.Add(NewMark(11, 11, "")));
}

TEST(MarkLogTest, OnlyTheLatestRollbackAfterItsCommitMovesAVersion) {
  const auto manifest = std::make_shared<v1::Manifest>();
  manifest->mutable_info()->set_id(7);
  manifest->mutable_info()->set_serial(5);
  EXPECT_EQ(WithRollback(manifest, {NewMark(4, 7, ""), NewMark(6, 8, ""), NewMark(7, 7, "best")}),
            manifest);
  EXPECT_EQ(WithRollback(manifest, {NewMark(6, 7, ""), NewMark(9, 7, "")})->info().serial(), 9);
}

}  // namespace
}  // namespace ferry::server
