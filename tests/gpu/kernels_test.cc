// The CUDA kernels, against the CPU's or against plain loops.
#include <bit>
#include <cmath>
#include <numeric>

#include "core/limits.h"
#include "tests/harness/float_oracle.h"
#include "tests/harness/gpu_job.h"

namespace ferry {
namespace {

// The simulator's first two GPUs are of different generations.
class KernelTest : public testing::TestWithParam<int> {
 protected:
  GpuRank gpu_{SharedCluster(), PlaceRanks({0, 0}, "gloo").value()[GetParam()]};
  const DeviceClient host_{gpu_.client, "cpu"};
  std::mt19937 random_{static_cast<unsigned>(7 + GetParam())};

  int64_t Below(int64_t end) { return static_cast<int64_t>(random_() % end); }
};
INSTANTIATE_TEST_SUITE_P(, KernelTest, testing::Values(0, 1));

// Every code of a narrow dtype. Of a wide one, random bits and the values at which casts change.
Bytes Samples(DType dtype) {
  if (SizeOf(dtype) <= 2) {
    std::vector<uint16_t> codes(SizeOf(dtype) == 1 ? 256 : 65536);
    std::iota(codes.begin(), codes.end(), 0);
    return BytesOf(codes);
  }
  std::vector<double> edges = {0, NAN, INFINITY, 464, 465, 248, 61439, 61440, 65519, 65520};
  for (int exponent = -160; exponent <= 130; ++exponent) {
    for (const double mantissa : {1.0, 1.0625, 1.1875, 1 + 0x1p-8, 1 + 0x1p-11, 2 - 0x1p-30}) {
      edges.push_back(std::ldexp(mantissa, exponent));
    }
  }
  for (size_t i = 0, count = edges.size(); i < count; ++i) edges.push_back(-edges[i]);
  const bool has_doubles = dtype == DType::kFloat64 || dtype == DType::kComplex128;
  Bytes bytes =
      has_doubles ? BytesOf(edges) : BytesOf(std::vector<float>(edges.begin(), edges.end()));
  const Bytes noise = RandomBytes(64 * kKiB, 3),
              small = BytesOf<int64_t>({1, -1, 257, (1 << 24) + 1});
  bytes.insert(bytes.end(), noise.begin(), noise.end());
  bytes.insert(bytes.end(), small.begin(), small.end());
  return bytes;
}

TEST_P(KernelTest, EveryCastGivesTheCpusBits) {
  for (const DType from : AllDTypes()) {
    const Bytes samples = Samples(from);
    const Tensor on_gpu = Upload(gpu_.client, samples, from),
                 on_host = Upload(host_, samples, from);
    for (const DType to : AllDTypes()) {
      if (from != to && (IsOpaque(from) || IsOpaque(to))) {
        EXPECT_THAT(gpu_.client.Copy(on_gpu, Must(gpu_.client.Empty(on_gpu.shape(), to))),
                    IsInvalid("cannot cast"));
        continue;
      }
      // Broadcasting takes the general kernel, even where a quicker one serves otherwise.
      for (const Shape& shape : {on_gpu.shape(), Shape{2, on_gpu.numel()}}) {
        if (shape.size() == 2 && !IsNarrowFloat(from) && !IsNarrowFloat(to)) continue;
        const Tensor result = Must(gpu_.client.Empty(shape, to)),
                     expected = Must(host_.Empty(shape, to));
        Must(gpu_.client.Copy(on_gpu, result));
        Must(host_.Copy(on_host, expected));
        ASSERT_TRUE(SameBytes(Download(result), Download(expected)))
            << NameOf(from) << " to " << FormatTensor(to, shape);
      }
    }
  }
}

TEST_P(KernelTest, EveryFp8ConversionGivesTheCpusBits) {
  for (const DType wide : kModelFloats) {
    for (const DType format : kFp8Formats) {
      for (const float scale : {1.0F, 7.0F, 1e-39F, 3e37F}) {
        for (const auto& [from, to] : {std::pair(wide, format), {format, wide}}) {
          const auto convert = [&, from = from, to = to](const DeviceClient& client) {
            const Tensor source = Upload(client, Samples(from), from);
            const Tensor result = Must(client.Empty(source.shape(), to));
            Must(client.ConvertFp8(source, result, {.scale = scale}));
            return Download(result);
          };
          ASSERT_TRUE(SameBytes(convert(gpu_.client), convert(host_)))
              << NameOf(from) << " to " << NameOf(to) << " with scale " << scale;
        }
      }
    }
  }
}

TEST_P(KernelTest, Fp8UnderScalesAlongAnAxisGivesTheCpusBits) {
  const auto convert = [](const DeviceClient& client, DType from, DType to,
                          const std::vector<float>& scales) -> absl::StatusOr<Bytes> {
    const Tensor samples = Upload(client, Samples(from), from);
    const Tensor source = Must(samples.View(0, {samples.numel() / 64, 4, 16}));
    const Tensor result = Must(client.Empty(source.shape(), to));
    FERRY_RETURN_IF_ERROR(client.ConvertFp8(
        source, result, {.scales = Upload(client, BytesOf(scales), DType::kFloat32), .axis = 1}));
    return Download(result);
  };
  const std::vector<float> scales = {1, 7, 1e-39F, 3e37F};
  for (const DType wide : kModelFloats) {
    for (const DType format : kFp8Formats) {
      for (const auto& [from, to] : {std::pair(wide, format), {format, wide}}) {
        ASSERT_TRUE(SameBytes(Must(convert(gpu_.client, from, to, scales)),
                              Must(convert(host_, from, to, scales))))
            << NameOf(from) << " to " << NameOf(to);
      }
    }
  }
  EXPECT_THAT(convert(gpu_.client, DType::kFloat32, DType::kUInt8, {1, 1, 0, 1}),
              IsInvalid("scale 2 is 0"));
}

TEST_P(KernelTest, ScaledFp8GivesTheCpusBits) {
  for (const DType wide : kModelFloats) {
    for (const Scaling& scaling : {Scaling{}, {.axis = 1}, {.block = {{3, 20}}}}) {
      const auto round_trip = [&](const DeviceClient& client) {
        const Tensor samples = Upload(client, Samples(wide), wide);
        const Shape shape = {samples.numel() / 64, 64};
        const Tensor values = Must(samples.View(0, shape));
        const Tensor codes = Must(client.Empty(shape, DType::kUInt8));
        const Tensor scales =
            Must(client.Empty(Must(ShapeOfScales(shape, scaling)), DType::kFloat32));
        Must(client.QuantizeFp8(values, codes, scales, scaling));
        Must(client.DequantizeFp8(codes, scales, values, scaling));
        return std::vector{Download(scales), Download(codes), Download(values)};
      };
      EXPECT_TRUE(round_trip(gpu_.client) == round_trip(host_)) << NameOf(wide);
    }
  }
}

TEST_P(KernelTest, ConversionsKeepWithinTheirViewsAtAnyAlignment) {
  using enum DType;
  constexpr int64_t kRoom = 8448;  // A multiple of 16, and more than a block's work.
  const std::vector<int64_t> counts = {1, 3, 7, 8, 9, 23, 24, 25, 40, 4095, 4097, 8192, 8201};
  for (const auto& [from, to] : {std::pair(kFloat32, kBFloat16),
                                 {kFloat16, kFloat32},
                                 {kFloat32, kFloat8E4M3FN},
                                 {kFloat8E5M2, kBFloat16},
                                 {kInt8, kInt64}}) {
    const auto convert = [&, from = from, to = to](const DeviceClient& client) {
      const Tensor source = Upload(client, RandomBytes(kRoom * SizeOf(from), 1), from);
      const Tensor result = Guarded(client, {64 * kRoom}, to);
      for (int64_t i = 0; i < 64; ++i) {
        const Shape shape = {counts[i % counts.size()]};
        Must(client.Copy(Must(source.View(i % 8, shape)),
                         Must(result.View(i * kRoom + i / 8, shape))));
      }
      return Download(result);
    };
    EXPECT_TRUE(SameBytes(convert(gpu_.client), convert(host_)))
        << NameOf(from) << " to " << NameOf(to);
  }
}

// Some elements of a buffer, with the strides of a sliced, reversed and transposed tensor.
struct Arrangement {
  Array Over(Array buffer) const {
    buffer.data = static_cast<std::byte*>(buffer.data) + places[0];
    buffer.dtype = dtype;
    buffer.shape = shape;
    buffer.strides = strides;
    return buffer;
  }

  DType dtype;
  Shape shape;
  std::vector<int64_t> strides;
  std::vector<int64_t> places;  // In bytes, of each element in row-major order.
  int64_t buffer_bytes;
};

Arrangement RandomLayout(std::mt19937& random) {
  using enum DType;
  Arrangement layout = {std::array{kUInt8, kInt16, kFloat32, kInt64, kComplex128}[random() % 5]};
  const int64_t width = SizeOf(layout.dtype), lead = random() % 17;
  int64_t span = random() % 3 == 0 ? 2 : 1, first = 0;
  for (int axis = 0, count = 1 + random() % 3; axis < count; ++axis) {
    const int64_t size = 1 + random() % (axis == 0 ? 150 : 9);
    const bool reversed = random() % 5 == 0;
    layout.shape.insert(layout.shape.begin(), size);
    layout.strides.insert(layout.strides.begin(), reversed ? -span : span);
    first += reversed ? (size - 1) * span : 0;
    span *= size + random() % 2;
  }
  if (random() % 4 == 0) {
    std::swap(layout.shape.front(), layout.shape.back());
    std::swap(layout.strides.front(), layout.strides.back());
  }
  for (int64_t index = 0; index < ElementCount(layout.shape); ++index) {
    int64_t place = first, rest = index;
    for (size_t axis = layout.shape.size(); axis-- > 0; rest /= layout.shape[axis]) {
      place += rest % layout.shape[axis] * layout.strides[axis];
    }
    layout.places.push_back(lead + place * width);
  }
  layout.buffer_bytes = std::ranges::max(layout.places) + width;
  return layout;
}

TEST_P(KernelTest, StridedCopiesAndIntervalsTouchOnlyTheirElements) {
  for (int trial = 0; trial < 120; ++trial) {
    const Arrangement layout = RandomLayout(random_);
    SCOPED_TRACE(FormatTensor(layout.dtype, layout.shape) + " by " + FormatShape(layout.strides));
    const int64_t count = ElementCount(layout.shape), width = SizeOf(layout.dtype);
    const bool by_intervals = trial % 2 == 1;
    std::vector<Interval> list = {{0, by_intervals ? 1 : count}};
    while (list.back().end < count) {
      const int64_t start = std::min(count, list.back().end + Below(4));
      list.push_back({start, std::min(count, start + Below(trial % 4 == 1 ? 3 : 90))});
    }
    std::shuffle(list.begin(), list.end(), random_);

    const Bytes bytes = RandomBytes(layout.buffer_bytes, trial);
    Bytes packed, unpacked(bytes.size(), kGuard);
    for (const auto [start, end] : list) {
      for (int64_t i = start; i < end; ++i) {
        const auto element = bytes.begin() + layout.places[i];
        packed.insert(packed.end(), element, element + width);
        std::copy_n(element, width, unpacked.begin() + layout.places[i]);
      }
    }
    const Array source = gpu_.Own(bytes, DType::kUInt8);
    const Array destination = gpu_.Own(Bytes(bytes.size(), kGuard), DType::kUInt8);
    if (by_intervals) {
      const Array sliced = Must(gpu_.client.SliceIntervals(layout.Over(source), list));
      ASSERT_TRUE(SameBytes(gpu_.Read(sliced), packed));
      Must(gpu_.client.SetIntervals(sliced, layout.Over(destination), list));
    } else {
      const Tensor copy = Must(gpu_.client.FromArray(layout.Over(source), {gpu_.client.device()}));
      ASSERT_TRUE(SameBytes(Download(copy), packed));
      Must(gpu_.client.Copy(copy, layout.Over(destination)));
    }
    ASSERT_TRUE(SameBytes(gpu_.Read(destination), unpacked));
  }
}

TEST_P(KernelTest, IntervalsTakeAStridedPackedArrayAndAListOnTheGpu) {
  const Array whole = gpu_.Own<int32_t>({0, 1, 2, 3, 4, 5, 6, 7}, DType::kInt32);
  const Array spaced = gpu_.Own<int32_t>({-1, -1, -1, -1, -1}, DType::kInt32);
  Array packed = spaced;
  packed.shape = {3};
  packed.strides = {2};
  const Tensor list = Upload(gpu_.client, BytesOf<int64_t>({6, 8, 1, 2}), {2, 2}, DType::kInt64);
  Must(gpu_.client.SliceIntervals(whole, list, packed));
  EXPECT_EQ(gpu_.Read(spaced), BytesOf<int32_t>({6, -1, 7, -1, 1}));
  const Tensor zeros = Must(gpu_.client.Zeros({8}, DType::kInt32));
  Must(gpu_.client.SetIntervals(packed, zeros, list));
  EXPECT_EQ(Download(zeros), BytesOf<int32_t>({0, 1, 0, 0, 0, 0, 6, 7}));

  EXPECT_THAT(gpu_.client.SliceIntervals(whole, list, Guarded(host_, {3}, DType::kInt32)),
              IsInvalid("the source is on " + whole.device(), "destination on cpu"));
  gpu_.stream.Fill(Must(list.Map()).data(), std::byte{0x7F}, 16);
  EXPECT_THAT(gpu_.client.SetIntervals(packed, zeros, list),
              IsInvalid("interval 0", "out of range"));
}

TEST_P(KernelTest, OffsetsPassFourGiB) {
  const int64_t far = 4 * kGiB + 5;
  const Tensor whole = Must(gpu_.client.Empty({far + 100}, DType::kUInt8));
  const Bytes bytes = RandomBytes(100, 4);
  const std::vector<Interval> list = {{far + 40, far + 100}, {far, far + 40}};
  Must(gpu_.client.SetIntervals(Upload(gpu_.client, bytes, DType::kUInt8), whole, list));
  EXPECT_EQ(Download(Must(whole.View(far + 40, {60}))), Bytes(bytes.begin(), bytes.begin() + 60));
  EXPECT_EQ(Download(Must(gpu_.client.SliceIntervals(whole, list))), bytes);
}

}  // namespace
}  // namespace ferry
