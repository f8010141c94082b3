#include "kernels/delta/delta.h"

#include <random>
#include <vector>

#include "tests/harness/simd_test_base.h"

namespace ferry {
namespace {

using Bytes = std::vector<std::byte>;
using DeltaTest = SimdTest;
FERRY_SIMD_SUITE(DeltaTest);

Bytes RandomBytes(size_t size, std::mt19937& random) {
  Bytes bytes(size);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
  return bytes;
}

TEST_P(DeltaTest, TheFormatIsAGapAndAWord) {
  const Bytes before(1000);
  Bytes after = before;
  after[3] = std::byte{7};
  after[604] = std::byte{9};
  Bytes delta(100);
  delta.resize(EncodeDelta(before.data(), after.data(), 1000, absl::MakeSpan(delta)).value());
  const std::vector<int> expected = {1, 0, 7, 0x80 + 300 % 128, 300 / 128, 9, 0};
  const auto as_int = [](std::byte byte) { return std::to_integer<int>(byte); };
  EXPECT_TRUE(std::ranges::equal(delta, expected, {}, as_int));
}

TEST_P(DeltaTest, RestoresAnyLengthAtAnyDensity) {
  std::mt19937 random(1);
  for (int round = 0; round < 600; ++round) {
    const int size = round < 300 ? 2 * (round / 3) : 2 * static_cast<int>(random() % 40'000);
    Bytes bytes = RandomBytes(size, random);
    Bytes after = bytes;
    const unsigned one_in = std::array{1, 50, 30'000}[round % 3];
    for (std::byte& byte : after) {
      if (random() % one_in == 0) byte ^= std::byte{1} << random() % 8;
    }
    Bytes delta(2 * size + 16);
    delta.resize(EncodeDelta(bytes.data(), after.data(), size, absl::MakeSpan(delta)).value());
    ASSERT_TRUE(ApplyDelta(delta, absl::MakeSpan(bytes)));
    ASSERT_EQ(bytes, after) << "round " << round;
  }
}

TEST_P(DeltaTest, GivesUpWithinItsRoom) {
  std::mt19937 random(2);
  const Bytes before = RandomBytes(4096, random);
  const Bytes after = RandomBytes(4096, random);
  Bytes delta(4096);
  EXPECT_FALSE(EncodeDelta(before.data(), after.data(), 4096, {delta.data(), 2048}));
  EXPECT_EQ(Bytes(delta.begin() + 2048, delta.end()), Bytes(2048));
}

TEST_P(DeltaTest, GarbageWritesNothingOutside) {
  std::mt19937 random(3);
  int refused = 0;
  for (int round = 0; round < 20'000; ++round) {
    Bytes bytes(3 * 256);
    refused += ApplyDelta(RandomBytes(random() % 24, random), {bytes.data() + 256, 256}) ? 0 : 1;
    std::fill_n(bytes.begin() + 256, 256, std::byte{0});
    ASSERT_EQ(bytes, Bytes(3 * 256));
  }
  EXPECT_GT(refused, 10'000);
}

}  // namespace
}  // namespace ferry
