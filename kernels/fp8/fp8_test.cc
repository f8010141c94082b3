#include "kernels/fp8/fp8.h"

#include <bit>
#include <cmath>
#include <numeric>

#include "tests/harness/bytes.h"
#include "tests/harness/float_oracle.h"
#include "tests/harness/simd_test_base.h"

namespace ferry {
namespace {

using Fp8Test = SimdTest;
FERRY_SIMD_SUITE(Fp8Test);

constexpr float kScales[] = {1, 0.5, 7, 0.013F, 1e-30F, 3e30F};

std::vector<uint32_t> Codes(uint32_t count) {
  std::vector<uint32_t> codes(count);
  std::iota(codes.begin(), codes.end(), 0);
  return codes;
}

void ExpectEncodesAsTheOracle(const Fp8Conversion& conversion,
                              const std::vector<uint32_t>& inputs) {
  Bytes out(inputs.size());
  EncodeFp8(conversion, PackCodes(conversion.wide, inputs).data(), out.data(), std::ssize(inputs),
            StoreHint::kCached);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const float value = OracleDecode(conversion.wide, inputs[i]);
    ASSERT_EQ(std::to_integer<uint32_t>(out[i]),
              OracleEncode(conversion.format, value / conversion.scale, /*saturate=*/true))
        << NameOf(conversion.wide) << " " << value << " / " << conversion.scale << " as "
        << NameOf(conversion.format);
  }
}

TEST_P(Fp8Test, EncodesEvery16BitPattern) {
  for (const DType wide : {DType::kFloat16, DType::kBFloat16}) {
    for (const DType format : kFp8Formats) {
      for (const float scale : kScales) {
        ExpectEncodesAsTheOracle({wide, format, scale}, Codes(65536));
      }
    }
  }
}

TEST_P(Fp8Test, EncodesFloat32OnAndBesideEveryTie) {
  // Each tie is a bfloat16 value.
  std::vector<uint32_t> inputs = ValuesOf<uint32_t>(RandomBytes(1 << 18, 2));
  for (const uint32_t top : Codes(65536)) {
    inputs.insert(inputs.end(), {(top << 16) - 1, top << 16, (top << 16) + 1});
  }
  for (const DType format : kFp8Formats) {
    for (const float scale : {1.0F, 7.0F}) {
      ExpectEncodesAsTheOracle({DType::kFloat32, format, scale}, inputs);
    }
  }
}

TEST_P(Fp8Test, DecodesEveryCode) {
  for (const DType wide : kModelFloats) {
    for (const DType format : kFp8Formats) {
      for (const float scale : kScales) {
        Bytes out(256 * SizeOf(wide));
        DecodeFp8({wide, format, scale}, PackCodes(format, Codes(256)).data(), out.data(), 256,
                  StoreHint::kCached);
        for (const uint32_t code : Codes(256)) {
          ASSERT_TRUE(SameFloat(wide, CodeAt(wide, out.data(), code),
                                OracleEncode(wide, OracleDecode(format, code) * scale)))
              << NameOf(format) << " code " << code << " * " << scale << " as " << NameOf(wide);
        }
      }
    }
  }
}

// Long runs go in blocks, which a NaN among them must not disturb.
TEST_P(Fp8Test, LongRunsGiveWhatSingleElementsDo) {
  constexpr int64_t kCount = 5003;
  for (const DType wide : kModelFloats) {
    const int64_t size = SizeOf(wide);
    for (const float scale : {1.0F, 0.013F, 1e-37F, 3e36F}) {
      for (const StoreHint hint : {StoreHint::kCached, StoreHint::kStreaming}) {
        for (const DType format : kFp8Formats) {
          const Fp8Conversion conversion = {wide, format, scale, /*saturate=*/scale != 1};
          const Bytes in = RandomBytes(kCount * size, 3);
          Bytes values((kCount + 4) * size, kGuard), expected_values = values;
          Bytes codes(kCount + 4, kGuard), expected_codes = codes;
          for (int64_t i = 0; i < kCount; ++i) {
            DecodeFp8(conversion, &in[i], &expected_values[(i + 3) * size], 1, StoreHint::kCached);
            EncodeFp8(conversion, &in[i * size], &expected_codes[i + 3], 1, StoreHint::kCached);
          }
          DecodeFp8(conversion, in.data(), &values[3 * size], kCount, hint);
          EncodeFp8(conversion, in.data(), &codes[3], kCount, hint);
          ASSERT_TRUE(SameBytes(values, expected_values)) << NameOf(wide) << " " << scale;
          ASSERT_TRUE(SameBytes(codes, expected_codes)) << NameOf(wide) << " " << scale;
        }
      }
    }
  }
}

TEST_P(Fp8Test, GivesTheCodesThatCudaGives) {
  struct Case {
    float value, scale;
    int e4m3, e5m2;
  };
  const Case cases[] = {
      {-0.0F, 1, 0x80, 0x80},
      {0x1p-10F, 1, 0x00, 0x14},         // Half of E4M3's smallest step: down to even.
      {0x1.000002p-10F, 1, 0x01, 0x14},  // Just above it.
      {1.0625F, 1, 0x38, 0x3C},          // A tie that goes down.
      {1.1875F, 1, 0x3A, 0x3D},          // A tie that goes up.
      {1.062744140625F, 1, 0x39, 0x3C},  // By way of float16 this would be 0x38.
      {1624, 7, 0x76, 0x5B},             // By the reciprocal this would be 0x77.
      {465, 1, 0x7E, 0x5F},              // Past E4M3's range.
      {61440, 1, 0x7E, 0x7B},            // Would round to E5M2's infinity.
      {-INFINITY, 1, 0xFE, 0xFB},
      {-NAN, 1, 0x7F, 0x7F},
  };
  for (const Case& c : cases) {
    const auto encode = [&](DType format) {
      std::byte code{};
      EncodeFp8({DType::kFloat32, format, c.scale}, reinterpret_cast<const std::byte*>(&c.value),
                &code, 1, StoreHint::kCached);
      return std::to_integer<int>(code);
    };
    EXPECT_EQ(encode(DType::kFloat8E4M3FN), c.e4m3) << c.value;
    EXPECT_EQ(encode(DType::kFloat8E5M2), c.e5m2) << c.value;
  }
}

TEST_P(Fp8Test, WritesExactlyItsOutputAtAnyLengthAndAlignment) {
  const Bytes codes = PackCodes(DType::kUInt8, Codes(120));
  for (const DType wide : kModelFloats) {
    const int64_t size = SizeOf(wide);
    for (const StoreHint hint : {StoreHint::kCached, StoreHint::kStreaming}) {
      for (int count = 0; count <= 100; ++count) {
        for (int offset = 0; offset < 19; ++offset) {
          Bytes values(120 * size, kGuard), expected_values = values;
          Bytes again(120, kGuard), expected_again = again;
          for (int i = offset; i < offset + count; ++i) {
            const uint32_t bits = OracleEncode(wide, OracleDecode(DType::kFloat8E4M3FN, i));
            std::memcpy(&expected_values[i * size], &bits, size);
            expected_again[i] = codes[i];
          }
          DecodeFp8({wide}, &codes[offset], &values[offset * size], count, hint);
          EncodeFp8({wide}, &values[offset * size], &again[offset], count, hint);
          ASSERT_TRUE(SameBytes(values, expected_values)) << count << " at " << offset;
          ASSERT_TRUE(SameBytes(again, expected_again)) << count << " at " << offset;
        }
      }
    }
  }
}

}  // namespace
}  // namespace ferry
