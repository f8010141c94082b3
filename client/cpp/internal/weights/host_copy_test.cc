#include "client/cpp/internal/weights/host_copy.h"

#include <deque>

#include "core/rounding.h"
#include "kernels/checksum/checksum.h"
#include "tests/harness/bytes.h"

namespace ferry::internal {
namespace {

// Arrays of float32, of which some have gaps and some are cast, and the shard that they make.
class HostCopyTest : public testing::Test {
 protected:
  HostCopyTest() {
    std::mt19937 random(2);
    for (int i = 0; i < 60; ++i) {
      const int64_t count = 1 + random() % (i % 10 == 0 ? 1'500'000 : 3000);
      const int64_t stride = 1 + random() % 2;
      const DType dtype = random() % 2 ? DType::kFloat32 : DType::kBFloat16;
      const int64_t width = SizeOf(dtype);
      std::vector<float>& values = values_.emplace_back(count * stride);
      const int64_t offset = std::ssize(shard_);
      shard_.resize(offset + RoundUp(count * width, 64));
      for (int64_t k = 0; k < count; ++k) {
        float& value = values[k * stride] = static_cast<float>(random() % 256);
        std::memcpy(&shard_[offset + k * width], reinterpret_cast<char*>(&value) + 4 - width,
                    width);
      }
      arrays_.push_back({values.data(), DType::kFloat32, {count}, {stride}});
      packed_.push_back({&arrays_.back(), offset, count * width, dtype});
    }
  }

  std::deque<std::vector<float>> values_;
  std::deque<Array> arrays_;
  std::vector<PackedArray> packed_;
  Bytes shard_;
};

TEST_F(HostCopyTest, PacksWithZerosBetweenAndHashesEachStretch) {
  Bytes actual(shard_.size(), kGuard);
  std::vector<uint64_t> checksums(StretchCount(std::ssize(shard_))), expected = checksums;
  PackOnHost(packed_, 0, std::ssize(shard_), actual.data(), checksums.data());
  EXPECT_TRUE(SameBytes(actual, shard_));
  ChecksumStretches(shard_, expected.data());
  EXPECT_EQ(checksums, expected);
}

TEST_F(HostCopyTest, PacksAnyRange) {
  const int64_t begin = packed_[10].offset + 64, end = packed_[30].offset + 64;
  Bytes actual(end - begin, kGuard);
  PackOnHost(packed_, begin, end, actual.data(), nullptr);
  EXPECT_TRUE(SameBytes(actual, Bytes(shard_.begin() + begin, shard_.begin() + end)));
}

TEST_F(HostCopyTest, UnpacksWhatItHasPacked) {
  const auto expected = values_;
  std::vector<PackedArray> uncast;
  for (size_t i = 0; i < packed_.size(); ++i) {
    if (packed_[i].dtype != DType::kFloat32) continue;
    std::ranges::fill(values_[i], 0);
    uncast.push_back(packed_[i]);
  }
  UnpackOnHost(shard_.data(), uncast);
  EXPECT_TRUE(values_ == expected);
}

}  // namespace
}  // namespace ferry::internal
