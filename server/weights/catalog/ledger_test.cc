#include "server/weights/catalog/ledger.h"

#include "gtest/gtest.h"

namespace ferry::server {
namespace {

TEST(LedgerTest, TheNextTermStartsAboveEverySerialThoughItsClockIsBehind) {
  Ledger ledger({}, 2 * kLowestSerial);
  std::vector<v1::LedgerEntry> stored = ledger.Entries();
  int write_count = 0;
  for (uint64_t serial = 2 * kLowestSerial, step = 0; step < 1000; ++step, serial += 10'000'000) {
    if (ledger.NoteSerial(serial)) {
      stored = ledger.Entries();
      ++write_count;
    }
    ASSERT_GT(Ledger(stored, kLowestSerial).Hello({}).last_serial(), serial);
  }
  EXPECT_LT(write_count, 20);
}

TEST(LedgerTest, KeepsAMarksRemovalAndForgetsAUserThatHasGone) {
  Ledger ledger({}, 0);
  v1::CatalogUpdate update;
  update.add_marks()->set_tag("best");
  update.add_users()->set_id(1);
  ledger.Hear(update);
  update.mutable_marks(0)->set_removed_serial(5);
  update.mutable_users(0)->set_is_gone(true);
  ledger.Hear(update);
  const v1::CatalogRequest::Hello hello = Ledger(ledger.Entries(), 0).Hello({}).hello();
  ASSERT_EQ(hello.marks_size(), 1);
  EXPECT_EQ(hello.marks(0).removed_serial(), 5);
  EXPECT_TRUE(hello.users().empty());
}

}  // namespace
}  // namespace ferry::server
