#include "kernels/fp8/scaled_fp8.h"

#include <cfloat>
#include <cmath>

#include "tests/harness/scaled_oracle.h"
#include "tests/harness/simd_test_base.h"

namespace ferry {
namespace {

using Kind = ScaledFp8Step::Kind;
using ScaledFp8Test = SimdTest;
FERRY_SIMD_SUITE(ScaledFp8Test);

Bytes WithGuard(Bytes bytes) {
  bytes.resize(bytes.size() + 4, kGuard);
  return bytes;
}

TEST_P(ScaledFp8Test, MatchesTheOracleWhereverTheWorkIsCut) {
  std::mt19937 random(5);
  for (ScaledCase& test : SmallScaledCases()) {
    SCOPED_TRACE(test.ToString());
    Bytes scales = WithGuard(Bytes(test.scales.size()));
    Bytes codes = WithGuard(Bytes(test.codes.size()));
    Bytes decoded = WithGuard(Bytes(test.values.size()));
    const auto run = [&](Kind kind, Bytes& wide, size_t count) {
      const ScaledFp8Step step = {
          kind,         test.dtype,    GridOf(test.shape, test.scaling), wide.data(),
          codes.data(), scales.data(), static_cast<int64_t>(count)};
      // Backwards, so that a write past a part's end spoils the next.
      for (int64_t end = step.count, begin = 0; end > 0; end = begin) {
        begin = std::max<int64_t>(0, end - 1 - static_cast<int64_t>(random() % 300));
        RunScaledFp8(step, begin, end);
      }
    };
    run(Kind::kMeasure, test.values, test.codes.size());
    run(Kind::kDivide, test.values, test.scales.size() / 4);
    run(Kind::kEncode, test.values, test.codes.size());
    run(Kind::kDecode, decoded, test.codes.size());
    ASSERT_TRUE(SameBytes(scales, WithGuard(test.scales)));
    ASSERT_TRUE(SameBytes(codes, WithGuard(test.codes)));
    ASSERT_TRUE(IsDecoded(test, decoded.data()));
    ASSERT_EQ(decoded[test.values.size()], kGuard);
  }
}

TEST(ScaleTest, IsFiniteAndPositive) {
  EXPECT_EQ(ScaleFor(896), 2);
  EXPECT_EQ(ScaleFor(0), 1);
  EXPECT_EQ(ScaleFor(FLT_TRUE_MIN), 1);
  EXPECT_EQ(ScaleFor(448 * FLT_TRUE_MIN), FLT_TRUE_MIN);
  EXPECT_TRUE(std::isfinite(448 * ScaleFor(FLT_MAX)));
}

}  // namespace
}  // namespace ferry
