#include "server/weights/relay/block_message.h"

#include "core/limits.h"
#include "tests/harness/bytes.h"
#include "tests/harness/matchers.h"

namespace ferry::server {
namespace {

constexpr int64_t kSize = 64 * kKiB + 128;

struct Copy {
  Copy(uint64_t id, Bytes contents, bool is_whole)
      : bytes(std::move(contents)), relayed({.copy_id = ShardId{id}, .size = kSize}, filled_bytes) {
    storage->data = bytes.data();
    relayed.Attach(storage);
    for (int block = 0; is_whole && block < relayed.block_count(); ++block) relayed.Add(block);
  }

  Bytes bytes;
  std::shared_ptr<Storage> storage = std::make_shared<Storage>();
  std::atomic<int64_t> filled_bytes = 0;
  RelayedCopy relayed;
};

class BlockMessageTest : public testing::Test {
 protected:
  static Bytes Changed(Bytes bytes) {
    for (size_t at = 1; at < bytes.size(); at += 1000) bytes[at] ^= std::byte{1};
    return bytes;
  }

  absl::StatusOr<BlockMessage::Decoded> Pass(const std::vector<int>& blocks,
                                             const Copy* parents_base, const Copy* childs_base,
                                             std::string wanted = "\1\1") {
    BlockMessage out(parent_.relayed), in(child_.relayed);
    for (const int block : blocks) {
      FERRY_RETURN_IF_ERROR(out.Append(block, parents_base ? &parents_base->relayed : nullptr));
    }
    std::ranges::copy(out.Finish(3), in.inbox().begin());
    return in.Decode(wanted, childs_base ? childs_base->bytes.data() : nullptr);
  }

  Copy base_{1, RandomBytes(kSize, 1), true};
  Copy parent_{2, Changed(base_.bytes), true};
  Copy child_{2, Bytes(kSize), false};
};

TEST_F(BlockMessageTest, BlocksArriveInAnyOrderWholeOrAsDeltas) {
  EXPECT_EQ(Must(Pass({1}, nullptr, &base_)).hops, 3);
  EXPECT_EQ(child_.relayed.missing_bytes(), 64 * kKiB);
  EXPECT_LT(Must(Pass({0}, &base_, &base_)).size, kKiB);
  EXPECT_TRUE(SameBytes(child_.bytes, parent_.bytes));
  EXPECT_EQ(child_.relayed.checksums(), parent_.relayed.checksums());
}

TEST_F(BlockMessageTest, SmallDeltasShareAMessageAndAHeartbeatHasNone) {
  EXPECT_EQ(Must(Pass({}, &base_, &base_)).block_count, 0);
  EXPECT_EQ(Must(Pass({0, 1}, &base_, &base_)).block_count, 2);
  EXPECT_TRUE(SameBytes(child_.bytes, parent_.bytes));
}

TEST_F(BlockMessageTest, NoBadBlockIsAdded) {
  const Copy other_base(1, RandomBytes(kSize, 2), true);
  const auto is_lost = Fails(absl::StatusCode::kDataLoss);
  EXPECT_THAT(Pass({0}, &base_, &other_base), is_lost);
  EXPECT_THAT(Pass({0}, &base_, nullptr), is_lost);
  EXPECT_THAT(Pass({1}, nullptr, nullptr, "\1"), is_lost);
  parent_.bytes[5] ^= std::byte{1};
  EXPECT_THAT(Pass({0}, nullptr, nullptr), is_lost);
  EXPECT_EQ(child_.relayed.missing_bytes(), kSize);
}

TEST_F(BlockMessageTest, AChildKeepsNeitherCopyFromBeingEvicted) {
  base_.storage = nullptr;
  EXPECT_GT(Must(Pass({0}, &base_, &base_)).size, 64 * kKiB);
  parent_.storage = nullptr;
  EXPECT_THAT(Pass({1}, nullptr, nullptr), Fails(absl::StatusCode::kUnavailable));
}

}  // namespace
}  // namespace ferry::server
