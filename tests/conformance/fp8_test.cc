#include <cmath>
#include <numeric>

#include "tests/conformance/conformance.h"
#include "tests/harness/float_oracle.h"

namespace ferry {
namespace {

using Fp8Test = ConformanceTest;
FERRY_CONFORMANCE_SUITE(Fp8Test);

TEST_P(Fp8Test, KvCachesRoundTripWithinTolerance) {
  // Caches repeat one random stretch, so that the largest need no second copy. Its length is prime,
  // so that a misplaced chunk shows.
  constexpr int64_t kStretch = 1'000'003;
  for (const DType dtype : kModelFloats) {
    std::mt19937 random(12);
    std::vector<uint32_t> codes(kStretch);
    std::vector<float> values(kStretch);
    for (int64_t i = 0; i < kStretch; ++i) {
      codes[i] = OracleEncode(dtype, std::uniform_real_distribution<float>(-224, 224)(random));
      values[i] = OracleDecode(dtype, codes[i]);
    }
    const Bytes stretch = PackCodes(dtype, codes);
    const auto expect_close = [&](const Bytes& result) {
      for (int64_t i = 0; i < std::ssize(result) / SizeOf(dtype); ++i) {
        const float back = OracleDecode(dtype, CodeAt(dtype, result.data(), i));
        ASSERT_LE(std::abs(values[i] - back), 0.001 + 0.1 * std::abs(back)) << i;
      }
    };

    for (const int64_t blocks : FullSize() ? Shape{1024, 10'000} : Shape{19}) {
      for (const int64_t head_size : {64, 80, 96, 112, 128, 256}) {
        for (const int64_t block_size : {8, 16, 32}) {
          const Shape shape = {blocks, 8, head_size, block_size};
          SCOPED_TRACE(FormatTensor(dtype, shape));
          const auto stretches = [&](const Tensor& tensor) {
            std::vector<Tensor> views;
            for (int64_t i = 0; i < tensor.numel(); i += kStretch) {
              views.push_back(Must(tensor.View(i, {std::min(kStretch, tensor.numel() - i)})));
            }
            return views;
          };
          const Tensor cache = Must(client_.Empty(shape, dtype));
          for (const Tensor& view : stretches(cache)) {
            Must(view.Write(stretch.data(), view.nbytes()));
          }
          const Tensor fp8 = Must(client_.Empty(shape, DType::kUInt8));
          Must(client_.ConvertFp8(cache, fp8));
          const Tensor back = Must(client_.Zeros(shape, dtype));
          Must(client_.ConvertFp8(fp8, back));

          const Bytes first = Download(stretches(back)[0]);
          expect_close(first);
          for (const Tensor& view : stretches(back)) {
            ASSERT_TRUE(
                SameBytes(Download(view), Bytes(first.begin(), first.begin() + view.nbytes())));
          }
        }
      }
    }
  }
}

TEST_P(Fp8Test, EveryFormatAndScaleGivesTheOraclesBits) {
  std::vector<uint16_t> patterns(65536);
  std::iota(patterns.begin(), patterns.end(), 0);
  for (const DType wide : {DType::kFloat16, DType::kBFloat16}) {
    const Tensor source = Upload(client_, patterns, wide);
    for (const DType format : kFp8Formats) {
      // The format comes from the dtype on the way there, and from the option on the way back.
      const Tensor typed = Guarded(client_, {65536}, format),
                   back = Guarded(client_, {65536}, wide);
      Must(client_.ConvertFp8(source, typed, {.scale = 0.3F}));
      const std::vector<uint8_t> codes = Values<uint8_t>(typed);
      Must(client_.ConvertFp8(Upload(client_, codes, DType::kUInt8), back,
                              {.format = format, .scale = 0.3F}));
      const std::vector<uint16_t> decoded = Values<uint16_t>(back);
      for (const uint16_t i : patterns) {
        ASSERT_EQ(codes[i], OracleEncode(format, OracleDecode(wide, i) / 0.3F, /*saturate=*/true))
            << i;
        ASSERT_TRUE(
            SameFloat(wide, decoded[i], OracleEncode(wide, OracleDecode(format, codes[i]) * 0.3F)))
            << i;
      }
    }
  }
}

TEST_P(Fp8Test, DefaultsToE4M3AndTakesScalarsAndEmptyTensors) {
  const Tensor code = Guarded(client_, {}, DType::kUInt8);
  Must(client_.ConvertFp8(Upload(client_, BytesOf<float>({144}), {}, DType::kFloat32), code));
  EXPECT_THAT(Values<uint8_t>(code), testing::ElementsAre(0x71));
  EXPECT_OK(client_.ConvertFp8(Guarded(client_, {0, 3}, DType::kUInt8),
                               Guarded(client_, {0, 3}, DType::kFloat16)));
}

TEST_P(Fp8Test, RefusesBadRequestsBeforeAnyWrite) {
  const Tensor floats = Must(client_.Zeros({4}, DType::kFloat32));
  const Tensor out = Guarded(client_, {4}, DType::kFloat8E5M2);
  EXPECT_THAT(client_.ConvertFp8(floats, floats), IsInvalid("float32 to float32"));
  EXPECT_THAT(client_.ConvertFp8(Guarded(client_, {4}, DType::kFloat64), out),
              IsInvalid("float64"));
  EXPECT_THAT(client_.ConvertFp8(Must(floats.View(0, {2, 2})), out), IsInvalid("[2,2]", "[4]"));
  EXPECT_THAT(client_.ConvertFp8(floats, out, {.format = DType::kFloat8E4M3FN}),
              IsInvalid("e4m3fn", "e5m2"));
  EXPECT_THAT(client_.ConvertFp8(floats, out, {.format = DType::kInt8}),
              IsInvalid("int8 is not FP8"));
  for (const float scale : {0.0F, -1.0F, INFINITY, NAN}) {
    EXPECT_THAT(client_.ConvertFp8(floats, out, {.scale = scale}),
                IsInvalid("finite and positive"));
  }
  EXPECT_TRUE(IsUntouched(out));
}

}  // namespace
}  // namespace ferry
