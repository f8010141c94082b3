#include "tests/conformance/conformance.h"
#include "tests/harness/scaled_oracle.h"

namespace ferry {
namespace {

using enum DType;

class ScaledFp8Test : public ConformanceTest {
 protected:
  // Between guards, and `skew` elements from an aligned address.
  struct Framed {
    bool Holds(const Bytes& expected) const {
      Bytes framed(whole.nbytes(), kGuard);
      std::ranges::copy(expected, framed.begin() + skew * SizeOf(whole.dtype()));
      return Download(whole) == framed;
    }

    int64_t skew;
    Tensor whole;
    Tensor view;
  };

  Framed Frame(const Shape& shape, DType dtype) {
    const int64_t skew = frames_++ % 7;
    const Tensor whole = Guarded(client_, {ElementCount(shape) + 32}, dtype);
    return {skew, whole, Must(whole.View(skew, shape))};
  }

  void Check(const ScaledCase& test) {
    SCOPED_TRACE(test.ToString());
    const Framed values = Frame(test.shape, test.dtype);
    const Framed codes = Frame(test.shape, frames_ % 3 == 0 ? kUInt8 : kFloat8E4M3FN);
    const Framed scales = Frame(test.scales_shape, kFloat32);
    const Framed decoded = Frame(test.shape, test.dtype);
    Must(values.view.Write(test.values.data(), std::ssize(test.values)));
    Must(client_.QuantizeFp8(values.view, codes.view, scales.view, test.scaling));
    Must(client_.DequantizeFp8(codes.view, scales.view, decoded.view, test.scaling));
    EXPECT_TRUE(values.Holds(test.values));
    EXPECT_TRUE(scales.Holds(test.scales));
    EXPECT_TRUE(codes.Holds(test.codes));
    const Bytes result = Download(decoded.view);
    EXPECT_TRUE(IsDecoded(test, result.data()));
    EXPECT_TRUE(decoded.Holds(result));
  }

 private:
  int64_t frames_ = 0;
};
FERRY_CONFORMANCE_SUITE(ScaledFp8Test);

TEST_P(ScaledFp8Test, EveryScalingMatchesTheOracle) {
  for (const ScaledCase& test : SmallScaledCases()) Check(test);
}

TEST_P(ScaledFp8Test, ThreadsThatShareAScaleAgreeOnIt) {
  Check(MakeScaledCase(kFloat32, {601, 500}, {.block = {{128, 128}}}, 1));
  Check(MakeScaledCase(kFloat32, {301, 8, 128}, {.axis = 1}, 2));
}

TEST_P(ScaledFp8Test, WhatDoesNotFitIsRefusedBeforeAnyWrite) {
  const Tensor values = Guarded(client_, {300, 200}, kBFloat16);
  const Tensor codes = Guarded(client_, {300, 200}, kFloat8E4M3FN);
  const Tensor scales = Guarded(client_, {3, 2}, kFloat32);
  const Scaling blocks = {.block = {{128, 128}}};
  const auto quantize = [&](const Scaling& scaling) {
    return client_.QuantizeFp8(values, codes, scales, scaling);
  };
  EXPECT_THAT(quantize({}), IsInvalid("float32[3,2]", "give float32[]"));
  EXPECT_THAT(quantize({.axis = 0}), IsInvalid("give float32[300]"));
  EXPECT_THAT(quantize({.axis = 2}), IsInvalid("no axis 2"));
  EXPECT_THAT(quantize({.axis = -3}), IsInvalid("no axis -3"));
  EXPECT_THAT(quantize({.block = {{0, 128}}}), IsInvalid("0 by 128"));
  EXPECT_THAT(quantize({0, blocks.block}), IsInvalid("not both"));
  EXPECT_THAT(client_.QuantizeFp8(codes, codes, scales, blocks),
              IsInvalid("give float32, float16"));
  EXPECT_THAT(
      client_.QuantizeFp8(values, Guarded(client_, {300, 200}, kFloat8E5M2), scales, blocks),
      IsInvalid("give float8_e4m3fn[300,200]"));
  EXPECT_THAT(client_.DequantizeFp8(codes, Guarded(client_, {3, 2}, kFloat16), values, blocks),
              IsInvalid("give float32[3,2]"));
  const Tensor row = Guarded(client_, {6}, kFloat32);
  const Tensor row_codes = Guarded(client_, {6}, kUInt8);
  EXPECT_THAT(client_.QuantizeFp8(row, row_codes, scales, blocks), IsInvalid("two axes"));
  EXPECT_THAT(client_.QuantizeFp8(row, row_codes, row, {.axis = 0}),
              IsInvalid("the scales", "overlap"));
  for (const Tensor& tensor : {values, codes, scales, row, row_codes})
    EXPECT_TRUE(IsUntouched(tensor));
}

}  // namespace
}  // namespace ferry
