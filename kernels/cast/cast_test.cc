#include "kernels/cast/cast.h"

#include <cmath>
#include <complex>
#include <numeric>

#include "tests/harness/bytes.h"
#include "tests/harness/float_oracle.h"
#include "tests/harness/simd_test_base.h"

namespace ferry {
namespace {

using CastTest = SimdTest;
FERRY_SIMD_SUITE(CastTest);

Bytes CastBytes(DType from, Bytes in, DType to) {
  const int64_t count = std::ssize(in) / SizeOf(from);
  Bytes out(count * SizeOf(to));
  Cast({in.data(), from, {count}}, {out.data(), to, {count}}, 0, count, StoreHint::kStreaming);
  return out;
}

template <typename To, typename From>
std::vector<To> CastValues(DType from, const std::vector<From>& values, DType to) {
  return ValuesOf<To>(CastBytes(from, BytesOf(values), to));
}

TEST_P(CastTest, RoundsBetweenAllFloatsToNearestEven) {
  std::vector<DType> floats(std::begin(kModelFloats), std::end(kModelFloats));
  floats.insert(floats.end(), std::begin(kFp8Formats), std::end(kFp8Formats));
  for (const DType from : floats) {
    std::vector<uint32_t> codes(SizeOf(from) == 1 ? 256 : 65536);
    std::iota(codes.begin(), codes.end(), 0);
    if (from == DType::kFloat32) {
      // On and beside the ties of float16 (bit 12) and bfloat16 (bit 15).
      for (const uint32_t top : std::exchange(codes, {})) {
        for (const uint32_t low : {0, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001}) {
          codes.push_back(top << 16 | low);
        }
      }
    }
    for (const DType to : floats) {
      const Bytes out = CastBytes(from, PackCodes(from, codes), to);
      for (int64_t i = 0; i < std::ssize(codes); ++i) {
        const uint32_t expected =
            OracleEncode(to, OracleDecode(from, codes[i]), to == DType::kFloat8E4M3FN);
        ASSERT_TRUE(SameFloat(to, CodeAt(to, out.data(), i), expected))
            << NameOf(from) << " code " << codes[i] << " to " << NameOf(to);
      }
    }
  }
}

TEST_P(CastTest, CarriesSmallIntegersBetweenEveryPairOfDTypes) {
  for (const DType first : AllDTypes()) {
    for (const DType second : AllDTypes()) {
      if (IsOpaque(first) || IsOpaque(second)) continue;
      std::vector<int32_t> values(2500), expected(2500);
      for (int i = 0; i < 2500; ++i) {
        values[i] = i % 7;
        expected[i] = first == DType::kBool || second == DType::kBool ? i % 7 != 0 : i % 7;
      }
      const Bytes there =
          CastBytes(first, CastBytes(DType::kInt32, BytesOf(values), first), second);
      ASSERT_TRUE(SameBytes(CastBytes(second, there, DType::kInt32), BytesOf(expected)))
          << NameOf(first) << " to " << NameOf(second);
    }
  }
}

TEST_P(CastTest, ConvertsTheAwkwardValues) {
  using enum DType;
  EXPECT_EQ((CastValues<int32_t, float>(kFloat32, {2.9F, -2.9F, NAN}, kInt32)),
            (std::vector<int32_t>{2, -2, 0}));
  EXPECT_EQ((CastValues<int64_t, double>(kFloat64, {1e30, -INFINITY}, kInt64)),
            (std::vector<int64_t>{INT64_MAX, INT64_MIN}));
  EXPECT_EQ((CastValues<uint64_t, double>(kFloat64, {0x1p63}, kUInt64)),
            (std::vector<uint64_t>{uint64_t{1} << 63}));
  EXPECT_EQ((CastValues<uint8_t, int32_t>(kInt32, {257, -1}, kUInt8)),
            (std::vector<uint8_t>{1, 255}));
  EXPECT_EQ((CastValues<float, int8_t>(kInt8, {-3}, kFloat32)), (std::vector<float>{-3}));
  EXPECT_EQ((CastValues<float, uint8_t>(kBool, {0, 1, 200}, kFloat32)),
            (std::vector<float>{0, 1, 1}));
  // By way of float64 this would round twice, down to 2^60.
  EXPECT_EQ((CastValues<float, int64_t>(kInt64, {(1LL << 60) + (1LL << 36) + 1}, kFloat32)),
            (std::vector<float>{0x1.000002p60F}));
  const std::vector<std::complex<float>> complex = {{1.5F, 2}, {0, 1}, {0, 0}};
  EXPECT_EQ(CastValues<double>(kComplex64, complex, kFloat64), (std::vector<double>{1.5, 0, 0}));
  EXPECT_EQ(CastValues<uint8_t>(kComplex64, complex, kBool), (std::vector<uint8_t>{1, 1, 0}));
  EXPECT_EQ(CastValues<double>(kComplex64, complex, kComplex128),
            (std::vector<double>{1.5, 2, 0, 1, 0, 0}));
}

TEST_P(CastTest, BroadcastsAnyRangeOfRandomShapes) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 500; ++trial) {
    Shape to(random() % 5);
    for (int64_t& size : to) size = 1 + static_cast<int64_t>(random() % 5);
    Shape padded = to;
    const size_t dropped = random() % (to.size() + 1);
    for (size_t i = 0; i < to.size(); ++i) padded[i] = i < dropped || random() % 2 ? 1 : to[i];
    const Shape from(padded.begin() + static_cast<int64_t>(dropped), padded.end());

    std::vector<int32_t> in(ElementCount(from));
    std::iota(in.begin(), in.end(), 0);
    std::vector<int64_t> out(ElementCount(to), -1), expected = out;
    const auto begin = static_cast<int64_t>(random() % out.size());
    const auto end = static_cast<int64_t>(begin + 1 + random() % (out.size() - begin));
    for (int64_t i = begin; i < end; ++i) {
      expected[i] = 0;
      for (int64_t axis = 0, inner = std::ssize(out); axis < std::ssize(to); ++axis) {
        inner /= to[axis];
        expected[i] = expected[i] * padded[axis] + i / inner % to[axis] % padded[axis];
      }
    }
    Cast({reinterpret_cast<std::byte*>(in.data()), DType::kInt32, from},
         {reinterpret_cast<std::byte*>(out.data()), DType::kInt64, to}, begin, end,
         StoreHint::kCached);
    ASSERT_EQ(out, expected) << FormatShape(from) << " to " << FormatShape(to);
  }
}

}  // namespace
}  // namespace ferry
