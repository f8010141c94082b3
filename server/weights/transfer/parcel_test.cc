#include "server/weights/transfer/parcel.h"

#include "tests/harness/bytes.h"
#include "tests/harness/matchers.h"

namespace ferry::server {
namespace {

// Two tiles of one size that go in place, and start and end within stretches.
class ParcelTest : public testing::Test {
 protected:
  static constexpr int64_t kSize = 5 * kStretchBytes;
  static constexpr int64_t kFirst = 64;
  static constexpr Encoding kFirstTry = {.may_be_delta = true, .may_go_in_place = true};

  ParcelTest() {
    Publish();
    std::vector<Tile> tiles;
    for (const int64_t at : {int64_t{0}, kSize}) {
      tiles.push_back({.from = {kFirst + at, 0, 1}, .shape = {1, kSize}, .is_in_place = true});
      plan_.destinations.push_back({{at, 0, 1}});
    }
    plan_.read_request = Must(ReadRequest::Make(tiles, kSize));
  }

  void Publish() { ChecksumStretches(shard_, checksums_.data()); }
  Bytes Wanted() const { return {&shard_[kFirst], &shard_[kFirst + 2 * kSize]}; }

  // Sends parcel `sent`, which the reader takes for parcel `expected`.
  absl::StatusOr<Unpacker::Decoded> Send(int sent, int expected, const Encoding& encoding) {
    const Source source = {
        shard_, checksums_, base_.empty() ? nullptr : base_.data(), {}, std::make_shared<char>()};
    Packer packer(plan_.read_request, [&] { return Sources{{0, source}}; }, {});
    Unpacker unpacker(plan_, copy_.data(), copy_.data(), StoreHint::kCached);
    const auto& parcels = plan_.read_request.parcels;
    FERRY_ASSIGN_OR_RETURN(const auto encoded, packer.Encode(parcels[sent], encoding));
    std::ranges::copy(encoded.message, unpacker.inbox().data());
    if (encoded.body) {
      body_ = encoded.body->data();
      std::ranges::copy(*encoded.body, unpacker.BodyOf(parcels[expected], encoding)->data());
    }
    return unpacker.Decode(parcels[expected], encoding);
  }

  Bytes shard_ = RandomBytes(3 * kSize, 1), base_, copy_ = Bytes(2 * kSize);
  std::vector<uint64_t> checksums_ = std::vector<uint64_t>(StretchCount(3 * kSize));
  SourcePlan plan_;
  const std::byte* body_ = nullptr;
};

TEST_F(ParcelTest, ADenseTileIsSentFromTheShard) {
  for (const int i : {0, 1}) EXPECT_FALSE(Must(Send(i, i, kFirstTry)).must_resend);
  EXPECT_EQ(body_, &shard_[kFirst + kSize]);
  EXPECT_TRUE(SameBytes(copy_, Wanted()));
}

TEST_F(ParcelTest, TheReaderNoticesADamagedShardAndTheResendBlamesIt) {
  shard_[2 * kStretchBytes] ^= std::byte{1};
  EXPECT_TRUE(Must(Send(0, 0, kFirstTry)).must_resend);
  EXPECT_THAT(Send(0, 0, {}), Fails(absl::StatusCode::kDataLoss, "has changed near byte 8192"));
}

TEST_F(ParcelTest, TheHolderChecksTheStretchesAtATilesEnds) {
  shard_[kFirst] ^= std::byte{1};
  EXPECT_THAT(Send(0, 0, kFirstTry), Fails(absl::StatusCode::kDataLoss, "near byte 0"));
}

TEST_F(ParcelTest, AParcelInAnothersPlaceIsNoticed) {
  EXPECT_TRUE(Must(Send(0, 1, kFirstTry)).must_resend);
  EXPECT_THAT(Send(0, 1, {}), Fails(absl::StatusCode::kDataLoss, "did not arrive"));
}

TEST_F(ParcelTest, ADeltaNeedsTheSameBaseAtBothEnds) {
  base_ = shard_;
  copy_ = Wanted();
  shard_[1000] ^= std::byte{1};
  Publish();
  EXPECT_LT(Must(Send(0, 0, kFirstTry)).received_bytes, 32);
  EXPECT_TRUE(SameBytes(copy_, Wanted()));

  copy_[kSize] ^= std::byte{1};
  EXPECT_TRUE(Must(Send(1, 1, kFirstTry)).must_resend);
  EXPECT_FALSE(Must(Send(1, 1, {})).must_resend);
  EXPECT_TRUE(SameBytes(copy_, Wanted()));
}

}  // namespace
}  // namespace ferry::server
