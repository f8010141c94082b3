#include "tests/harness/scaled_oracle.h"

#include <cmath>

#include "tests/harness/float_oracle.h"

namespace ferry {
namespace {

constexpr DType kFormat = DType::kFloat8E4M3FN;

// For each axis, how many of its indices share a scale.
Shape GroupSizes(const Shape& shape, const Scaling& scaling) {
  Shape sizes = scaling.block ? Shape(shape.size(), 1) : shape;
  if (scaling.axis) sizes[(*scaling.axis + shape.size()) % shape.size()] = 1;
  if (scaling.block) std::ranges::copy(*scaling.block, sizes.end() - 2);
  for (int64_t& size : sizes) size = std::max<int64_t>(size, 1);
  return sizes;
}

std::vector<uint32_t> RandomCodes(DType dtype, int64_t count, uint64_t seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  const std::vector<float> sizes = {0, 1e-44F, 1e-39F, 1e-6F, 0.02F, 1, 9000, 1e37F};
  std::vector<uint32_t> codes;
  for (float size = 1; std::ssize(codes) < count;) {
    if (random() % 40 == 0) size = sizes[random() % sizes.size()];
    const uint32_t odd = random() % 150;
    codes.push_back(OracleEncode(dtype, odd == 0   ? NAN
                                        : odd == 1 ? -INFINITY
                                                   : normal(random) * size));
  }
  return codes;
}

}  // namespace

std::string ScaledCase::ToString() const {
  return FormatTensor(dtype, shape) + " with scales " + FormatShape(scales_shape);
}

ScaledCase MakeScaledCase(DType dtype, const Shape& shape, const Scaling& scaling, uint64_t seed) {
  const std::vector<uint32_t> values = RandomCodes(dtype, ElementCount(shape), seed);
  ScaledCase test = {dtype, shape, scaling, PackCodes(dtype, values)};
  const Shape sizes = GroupSizes(shape, scaling);
  Shape counts;
  for (size_t i = 0; i < shape.size(); ++i) counts.push_back((shape[i] + sizes[i] - 1) / sizes[i]);
  if (scaling.block) test.scales_shape = counts;
  if (scaling.axis) test.scales_shape = {shape[(*scaling.axis + shape.size()) % shape.size()]};
  const auto group_of = [&](int64_t element) {
    int64_t group = 0;
    int64_t step = 1;
    for (size_t axis = shape.size(); axis-- > 0; element /= shape[axis], step *= counts[axis]) {
      group += element % shape[axis] / sizes[axis] * step;
    }
    return group;
  };

  std::vector<float> scales(ElementCount(test.scales_shape));
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const float magnitude = std::abs(OracleDecode(dtype, values[i]));
    if (std::isfinite(magnitude)) scales[group_of(i)] = std::max(scales[group_of(i)], magnitude);
  }
  for (float& scale : scales) scale = scale / 448 == 0 ? 1 : scale / 448;
  test.scales = BytesOf(scales);
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const float scale = scales[group_of(i)];
    const uint32_t code = OracleEncode(kFormat, OracleDecode(dtype, values[i]) / scale, true);
    test.codes.push_back(static_cast<std::byte>(code));
    test.decoded.push_back(OracleEncode(dtype, OracleDecode(kFormat, code) * scale));
  }
  return test;
}

std::vector<ScaledCase> SmallScaledCases() {
  const auto block = [](int64_t rows, int64_t columns) {
    return Scaling{.block = {{rows, columns}}};
  };
  std::vector<std::pair<Shape, Scaling>> forms = {
      {{}, {}},
      {{0, 3}, {}},
      {{0, 3}, {.axis = 1}},
      {{2, 0}, block(4, 4)},
      {{4099}, {}},
      {{37}, {.axis = 0}},
      {{3, 8, 5, 16}, {.axis = 1}},
      {{9, 1, 7}, {.axis = 1}},
      {{5, 67}, {.axis = 0}},
      {{23, 35}, {.axis = -1}},
      {{130, 64}, block(128, 128)},
      {{129, 192}, block(128, 128)},
      {{3, 9, 41}, block(4, 16)},
      {{2, 7, 19}, block(3, 1)},
      {{6, 50}, block(1, 3)},
      {{4, 5}, block(INT64_MAX / 2, INT64_MAX / 2)},
  };
  std::vector<ScaledCase> cases;
  for (const DType dtype : kModelFloats) {
    for (const auto& [shape, scaling] : forms) {
      cases.push_back(MakeScaledCase(dtype, shape, scaling, cases.size()));
    }
  }
  return cases;
}

testing::AssertionResult IsDecoded(const ScaledCase& test, const std::byte* actual) {
  for (int64_t i = 0; i < std::ssize(test.decoded); ++i) {
    if (SameFloat(test.dtype, CodeAt(test.dtype, actual, i), test.decoded[i])) continue;
    return testing::AssertionFailure() << "element " << i << " differs";
  }
  return testing::AssertionSuccess();
}

}  // namespace ferry
