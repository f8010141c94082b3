#include "server/weights/relay/block_tracker.h"

#include "core/limits.h"
#include "tests/harness/matchers.h"

namespace ferry::server {
namespace {

using testing::ElementsAre;
using testing::Optional;

// A copy of four blocks. Three parcels of 48 KiB cover 2.25 of them, and nothing covers the last.
class BlockTrackerTest : public testing::Test {
 protected:
  BlockTrackerTest() {
    storage_->data = bytes_.data();
    copy_.Attach(storage_);
    constexpr int64_t kTileBytes = 48 * kKiB;
    std::vector<Tile> tiles;
    for (int64_t i = 0; i < 3; ++i) {
      tiles.push_back({.from = {0, kTileBytes, 1}, .shape = {1, kTileBytes}});
      plans_[0].destinations.push_back(
          {.to = {i * kTileBytes, kTileBytes, 1}, .dtype = DType::kUInt8});
    }
    plans_[0].read_request = Must(ReadRequest::Make(tiles, 64 * kKiB));
  }

  std::string Deliver(BlockTracker& tracker, int parcel) {
    tracker.OnDelivered(plans_[0], plans_[0].read_request.parcels[parcel]);
    std::string had;
    for (int block = 0; block < 4; ++block) had += copy_.Has(block) ? '#' : '.';
    return had;
  }

  std::vector<std::byte> bytes_ = std::vector<std::byte>(256 * kKiB);
  std::shared_ptr<Storage> storage_ = std::make_shared<Storage>();
  std::atomic<int64_t> filled_bytes_ = 0;
  RelayedCopy copy_{{.size = 256 * kKiB}, filled_bytes_};
  std::vector<SourcePlan> plans_ = std::vector<SourcePlan>(1);
};

TEST_F(BlockTrackerTest, ABlockWaitsForAllItsParcels) {
  BlockTracker tracker(copy_, plans_);
  EXPECT_EQ(tracker.NeededParcels(plans_[0]), std::nullopt);
  EXPECT_EQ(Deliver(tracker, 2), "..##");
  EXPECT_EQ(Deliver(tracker, 0), "..##");
  EXPECT_EQ(Deliver(tracker, 1), "####");
}

TEST_F(BlockTrackerTest, AResumedFillNeedsOnlyTheParcelsOfItsMissingBlocks) {
  copy_.Add(0);
  BlockTracker tracker(copy_, plans_);
  EXPECT_THAT(tracker.NeededParcels(plans_[0]), Optional(ElementsAre(1, 2)));
  EXPECT_EQ(Deliver(tracker, 1), "#..#");
  EXPECT_EQ(Deliver(tracker, 2), "####");
  EXPECT_EQ(filled_bytes_, 256 * kKiB);
}

}  // namespace
}  // namespace ferry::server
