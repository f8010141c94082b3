#include "server/weights/common/replicas.h"

#include <numeric>
#include <span>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "plan/transfer_wire.h"

namespace ferry::server {
namespace {

// Large enough for several of a digest's blocks.
constexpr int64_t kRows = 300;
constexpr int64_t kColumns = 200;

// A rank that has one piece of the matrix whose element (i, j) is i * kColumns + j.
struct Rank {
  Rank(const Piece& piece, const Shape& buffer) : values(ElementCount(buffer), -1) {
    const Layout whole = {{{"w", DType::kInt32, {kRows, kColumns}}},
                          {{.buffers = {{"w", DType::kInt32, buffer}}, .pieces = {piece}}}};
    v1::PackedLayout packed;
    *packed.mutable_layout() = ToProto(whole);
    packed.add_offsets_bytes(0);
    layout = std::make_shared<ShardLayout>(ShardLayout::Parse(packed.SerializeAsString()).value());
  }

  std::shared_ptr<const ShardLayout> layout;
  std::vector<int32_t> values;
};

Rank Plain() {
  Rank rank({.box = Box::Whole({kRows, kColumns}), .position = {0, 0}}, {kRows, kColumns});
  std::iota(rank.values.begin(), rank.values.end(), 0);
  return rank;
}

Rank Transposed() {
  Rank rank({.box = Box::Whole({kRows, kColumns}), .transposed = true, .position = {0, 0}},
            {kColumns, kRows});
  for (int i = 0; i < kRows * kColumns; ++i) rank.values[i % kColumns * kRows + i / kColumns] = i;
  return rank;
}

// Elements 150 to 50,000, and then padding.
Rank Flat() {
  Rank rank({.box = Box::Whole({kRows, kColumns}), .flat = Interval{150, 50'000}, .position = {0}},
            {50'000});
  std::iota(rank.values.begin(), rank.values.end() - 150, 150);
  return rank;
}

absl::Status Compare(const std::vector<Rank>& ranks) {
  std::vector<std::shared_ptr<const ShardLayout>> shards;
  for (const Rank& rank : ranks) shards.push_back(rank.layout);
  FERRY_ASSIGN_OR_RETURN(const VersionLayout version,
                         VersionLayout::Merge(1, shards, std::vector(ranks.size(), 0)));
  FERRY_ASSIGN_OR_RETURN(const ReplicaCheck check, ReplicaCheck::Plan(version));
  return check.Run(version, [&](const ReplicaCheck::Requests& requests) {
    ReplicaCheck::Digests digests;
    for (const auto& [rank, request] : requests) {
      const auto bytes = std::as_bytes(std::span(ranks[rank].values));
      digests[rank] = TakeDigests(request, *shards[rank], {bytes.data(), bytes.size()}).value();
    }
    return digests;
  });
}

TEST(ReplicasTest, EqualValuesPassHoweverTheyAreLaidOutAndWhateverThePadding) {
  std::vector ranks = {Plain(), Transposed(), Flat(), Flat(), Plain()};
  ranks[3].values.back() = 7;
  EXPECT_EQ(Compare(ranks), absl::OkStatus());
}

TEST(ReplicasTest, AnyOneElementThatDiffersIsAMismatch) {
  for (const auto make : {Plain, Transposed, Flat}) {
    for (const int index : {0, 16'384, 49'849}) {
      std::vector ranks = {Plain(), make()};
      ++ranks[1].values[index];
      const absl::Status status = Compare(ranks);
      EXPECT_THAT(std::string(status.message()), testing::HasSubstr("of 'w' is not the same"));
      EXPECT_EQ(RanksAtFault(status), std::vector({0, 1}));
    }
  }
}

TEST(ReplicasTest, ARegionThatLeavesItsBufferIsRefused) {
  const Rank rank = Plain();
  for (const auto& [offset, stride, length] : {std::array<int64_t, 3>{-1, 1, 1},
                                               {kRows * kColumns, 1, 1},
                                               {1, 1, kRows * kColumns},
                                               {0, INT64_MAX, 3},
                                               {5, -1, 2},
                                               {0, 0, INT64_MAX},
                                               {0, 1, 0}}) {
    v1::DigestRequest request;
    v1::DigestRequest::Region& region = *request.add_regions();
    region.set_offset(offset);
    region.add_strides(stride);
    region.add_shape(length);
    EXPECT_TRUE(absl::IsInvalidArgument(TakeDigests(request, *rank.layout, {}).status()));
  }
}

}  // namespace
}  // namespace ferry::server
