// The demo and the benchmarks rest on this check, so it must be able to fail.
#include "client/cli/reference.h"

#include <cmath>

#include "tests/harness/bytes.h"
#include "tests/harness/float_oracle.h"
#include "tests/harness/matchers.h"

namespace ferry::cli {
namespace {

TEST(ReferenceTest, AcceptsTheOraclesAnswersAndNoOthers) {
  const DType types[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kFloat8E4M3FN};
  for (const DType from : types) {
    for (const DType to : types) {
      Bytes in = RandomBytes(400'000, 15);
      std::fill_n(in.begin(), 4, std::byte{0});
      std::vector<uint32_t> codes;
      for (int64_t i = 0; i < std::ssize(in) / SizeOf(from); ++i) {
        codes.push_back(OracleEncode(to, OracleDecode(from, CodeAt(from, in.data(), i)) / 3 * 0.5F,
                                     IsFloat8(to)));
      }
      EXPECT_OK(CheckConversion({from, to, 3, 0.5}, in, PackCodes(to, codes)));
      codes[0] ^= 1;
      EXPECT_THAT(CheckConversion({from, to, 3, 0.5}, in, PackCodes(to, codes)),
                  Fails(absl::StatusCode::kDataLoss, "element 0"));
    }
  }
}

TEST(ReferenceTest, AcceptsOnlyTheRightSlice) {
  const auto check = [](const std::vector<int16_t>& packed) {
    return CheckPacked(BytesOf<int16_t>({0, 1, 2, 3}), {{3, 4}, {0, 2}}, 2, BytesOf(packed)).ok();
  };
  EXPECT_TRUE(check({3, 0, 1}));
  EXPECT_FALSE(check({3, 0, 2}) || check({3, 0}) || check({3, 0, 1, 2}));
}

TEST(ReferenceTest, FindsTheLargestFiniteMagnitude) {
  for (const DType dtype : kModelFloats) {
    std::vector<uint32_t> codes;
    for (const float value : {1.0F, -6.0F, -INFINITY, NAN}) {
      codes.push_back(OracleEncode(dtype, value));
    }
    EXPECT_EQ(LargestMagnitude(dtype, PackCodes(dtype, codes)), 6);
  }
}

}  // namespace
}  // namespace ferry::cli
