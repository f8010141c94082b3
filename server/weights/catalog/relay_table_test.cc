#include "server/weights/catalog/relay_table.h"

#include <map>

#include "gtest/gtest.h"

namespace ferry::server {
namespace {

class RelayTableTest : public testing::Test {
 protected:
  // Node n's fill has the id n. Returns the parent's number, or 0 for the shards.
  uint64_t Ask(uint64_t node, v1::CatalogRequest::FindParent request = {}) {
    request.mutable_asker()->mutable_member()->set_id(node);
    request.mutable_asker()->set_fill_id(node);
    request.set_ticket(tickets_[node]);
    const v1::Parent parent = table_.Assign(request);
    tickets_[node] = parent.ticket();
    return parent.relay().fill_id();
  }

  uint64_t LookUp(uint64_t node) const {
    v1::CatalogRequest::LookUpParent request;
    request.set_fill_id(node);
    return table_.LookUp(request).relay().fill_id();
  }

  RelayTable table_{1};
  std::map<uint64_t, uint64_t> tickets_;
};

TEST_F(RelayTableTest, AThousandReadersOfALargeCopyFormOneChain) {
  v1::CatalogRequest::FindParent request;
  request.set_block_count(16'000);
  for (uint64_t node = 1; node <= 1000; ++node) ASSERT_EQ(Ask(node, request), node - 1);
}

TEST_F(RelayTableTest, TheChainOfASmallCopyForks) {
  std::map<uint64_t, int> depths, child_counts;
  for (uint64_t node = 1; node <= 1000; ++node) {
    const uint64_t parent = Ask(node);
    EXPECT_LE(depths[node] = depths[parent] + 1, 33);
    EXPECT_LE(++child_counts[parent], parent == 0 ? 1 : 2);
  }
}

TEST_F(RelayTableTest, AnOrphanTakesItsParentsPlaceAndNeverADescendant) {
  for (uint64_t node = 1; node <= 5; ++node) Ask(node);
  v1::CatalogRequest::FindParent request;
  request.add_failed_fill_ids(2);
  EXPECT_EQ(Ask(3, request), 1);
  EXPECT_EQ(LookUp(3), 1);
  table_.OnMemberLost(MemberId{1});
  EXPECT_EQ(Ask(3, request), 0);
  EXPECT_EQ(LookUp(3), 0);
  EXPECT_EQ(Ask(6), 5);
}

TEST_F(RelayTableTest, ReadersThatNeedDeltasChainByTheirBase) {
  v1::CatalogRequest::FindParent request;
  request.set_needs_base(true);
  for (uint64_t node = 1; node <= 6; ++node) {
    request.set_base_id(1 + node % 2);
    EXPECT_EQ(Ask(node, request), node <= 2 ? 0 : node - 2);
  }
}

TEST_F(RelayTableTest, CopiesHaveTheirOwnChainsAndTheOldestAreForgotten) {
  v1::CatalogRequest::FindParent request;
  for (uint64_t copy = 0; copy < 2000; ++copy) {
    request.set_copy_id(copy);
    ASSERT_EQ(Ask(1, request), 0);
  }
  EXPECT_EQ(Ask(2, request), 1);
  EXPECT_EQ(Ask(2), 0);
}

}  // namespace
}  // namespace ferry::server
