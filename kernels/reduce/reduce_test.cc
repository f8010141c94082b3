#include "kernels/reduce/reduce.h"

#include <cmath>
#include <complex>
#include <concepts>
#include <limits>

#include "gmock/gmock.h"
#include "tests/harness/bytes.h"
#include "tests/harness/float_oracle.h"
#include "tests/harness/simd_test_base.h"

namespace ferry {
namespace {

using testing::ElementsAre;
using enum Reduction;

class ReduceTest : public SimdTest {};
FERRY_SIMD_SUITE(ReduceTest);

// Also checks that a destination which is a source gets the same, and that nothing else changes.
Bytes Reduced(const ReduceSpec& spec, std::vector<Bytes> inputs) {
  const int64_t count = std::ssize(inputs[0]) / SizeOf(spec.from);
  Bytes out(count * SizeOf(spec.to) + 1, kGuard);
  std::vector<const std::byte*> sources;
  for (const Bytes& input : inputs) sources.push_back(input.data());
  std::vector<std::byte*> destinations = {out.data()};
  if (spec.from == spec.to) destinations.push_back(inputs.back().data());
  Reduce(spec, sources, destinations, count / 3, count, StoreHint::kStreaming);
  Reduce(spec, sources, destinations, 0, count / 3, StoreHint::kCached);
  EXPECT_EQ(out.back(), kGuard);
  out.pop_back();
  EXPECT_TRUE(spec.from != spec.to || inputs.back() == out);
  return out;
}

template <typename T>
T Scalar(Reduction reduction, T a, T b) {
  if constexpr (std::totally_ordered<T>) {
    if (reduction == kMin) return std::min(a, b);
    if (reduction == kMax) return std::max(a, b);
  }
  if constexpr (std::integral<T>) {
    const uint64_t x = a, y = b;
    if (reduction == kSum) return static_cast<T>(x + y);
    if (reduction == kProd) return static_cast<T>(x * y);
    return static_cast<T>(reduction == kBitAnd ? x & y : reduction == kBitOr ? x | y : x ^ y);
  } else {
    return reduction == kProd ? a * b : a + b;
  }
}

template <typename T>
T RandomValue(std::mt19937_64& random) {
  std::uniform_real_distribution<double> real(-9, 9);
  if constexpr (std::integral<T>) {
    return static_cast<T>(random());
  } else if constexpr (std::floating_point<T>) {
    return static_cast<T>(real(random));
  } else {
    return T(real(random), real(random));
  }
}

template <typename T>
void ExpectLikeScalarCode(DType dtype, std::initializer_list<Reduction> reductions) {
  std::mt19937_64 random(7);
  for (const Reduction reduction : reductions) {
    for (int step = 0; step <= 130; ++step) {
      const int count = step == 130 ? 20'011 : step, source_count = 1 + step % 4;
      std::vector<Bytes> inputs;
      std::vector<T> expected(count), values(count);
      for (int source = 0; source < source_count; ++source) {
        for (int i = 0; i < count; ++i) {
          values[i] = RandomValue<T>(random);
          expected[i] = source == 0 ? values[i] : Scalar(reduction, expected[i], values[i]);
        }
        inputs.push_back(BytesOf(values));
      }
      const int divisor = reduction == kAvg ? source_count : 1;
      for (T& value : expected) value /= divisor;
      ASSERT_TRUE(SameBytes(Reduced({reduction, dtype, dtype, divisor}, inputs), BytesOf(expected)))
          << NameOf(reduction) << " of " << count << " " << NameOf(dtype);
    }
  }
}

TEST_P(ReduceTest, IntegersWrap) {
  const auto all = {kSum, kProd, kMin, kMax, kBitAnd, kBitOr, kBitXor};
  ExpectLikeScalarCode<uint8_t>(DType::kUInt8, all);
  ExpectLikeScalarCode<int8_t>(DType::kInt8, all);
  ExpectLikeScalarCode<uint16_t>(DType::kUInt16, all);
  ExpectLikeScalarCode<int16_t>(DType::kInt16, all);
  ExpectLikeScalarCode<uint32_t>(DType::kUInt32, all);
  ExpectLikeScalarCode<int32_t>(DType::kInt32, all);
  ExpectLikeScalarCode<uint64_t>(DType::kUInt64, all);
  ExpectLikeScalarCode<int64_t>(DType::kInt64, all);
}

TEST_P(ReduceTest, FloatsCombineFromFirstToLast) {
  ExpectLikeScalarCode<float>(DType::kFloat32, {kSum, kAvg, kProd, kMin, kMax});
  ExpectLikeScalarCode<double>(DType::kFloat64, {kSum, kAvg, kProd, kMin, kMax});
  ExpectLikeScalarCode<std::complex<float>>(DType::kComplex64, {kSum, kAvg, kProd});
  ExpectLikeScalarCode<std::complex<double>>(DType::kComplex128, {kSum, kAvg, kProd});
}

TEST_P(ReduceTest, NarrowFloatsAreRoundedOnce) {
  constexpr int kCount = 5003;
  std::mt19937_64 random(8);
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat8E5M2}) {
    std::vector<Bytes> inputs;
    std::vector<float> sums(kCount);
    std::vector<uint32_t> codes(kCount);
    for (int source = 0; source < 5; ++source) {
      for (int i = 0; i < kCount; ++i) {
        codes[i] = OracleEncode(dtype, RandomValue<float>(random));
        sums[i] += OracleDecode(dtype, codes[i]);
      }
      inputs.push_back(PackCodes(dtype, codes));
    }
    for (int i = 0; i < kCount; ++i) codes[i] = OracleEncode(dtype, sums[i] / 5);
    EXPECT_TRUE(SameBytes(Reduced({kAvg, dtype, dtype, 5}, inputs), PackCodes(dtype, codes)));
    EXPECT_TRUE(SameBytes(Reduced({kAvg, dtype, DType::kFloat32}, inputs), BytesOf(sums)));
    EXPECT_TRUE(SameBytes(Reduced({kAvg, DType::kFloat32, dtype, 5}, {BytesOf(sums)}),
                          PackCodes(dtype, codes)));
  }
}

// Gloo's own float16 gives 1 here, because 15360 is also the bit pattern of 1.
TEST_P(ReduceTest, Float16AddsOneTo15360) {
  EXPECT_THAT(
      ValuesOf<uint16_t>(Reduced({kSum, DType::kFloat16, DType::kFloat16},
                                 {BytesOf<uint16_t>({0x3C00}), BytesOf<uint16_t>({0x7380})})),
      ElementsAre(0x7380));
}

TEST_P(ReduceTest, NaNWinsAnExtremeAndSoDoesTheFirstZero) {
  constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
  for (const Reduction reduction : {kMin, kMax}) {
    std::vector<float> first, second, expected;
    for (int repeat = 0; repeat < 17; ++repeat) {
      first.insert(first.end(), {kNaN, 1, 0.0, -0.0});
      second.insert(second.end(), {1, kNaN, -0.0, 0.0});
      expected.insert(expected.end(), {kNaN, kNaN, 0.0, -0.0});
    }
    EXPECT_TRUE(
        SameBytes(Reduced({reduction}, {BytesOf(first), BytesOf(second)}), BytesOf(expected)));
  }
}

TEST_P(ReduceTest, BoolStaysZeroOrOne) {
  const auto truth_table = [](Reduction reduction) {
    return ValuesOf<uint8_t>(
        Reduced({reduction, DType::kBool, DType::kBool},
                {BytesOf<uint8_t>({0, 0, 1, 1}), BytesOf<uint8_t>({0, 1, 0, 1})}));
  };
  for (const Reduction any : {kSum, kMax, kBitOr}) {
    EXPECT_THAT(truth_table(any), ElementsAre(0, 1, 1, 1));
  }
  for (const Reduction all : {kProd, kMin, kBitAnd}) {
    EXPECT_THAT(truth_table(all), ElementsAre(0, 0, 0, 1));
  }
  EXPECT_THAT(truth_table(kBitXor), ElementsAre(0, 1, 1, 0));
}

}  // namespace
}  // namespace ferry
