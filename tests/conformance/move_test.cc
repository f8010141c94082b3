#include <bit>

#include "core/limits.h"
#include "tests/conformance/conformance.h"
#include "tests/harness/float_oracle.h"

namespace ferry {
namespace {

using testing::ElementsAre;

using MoveTest = ConformanceTest;
FERRY_CONFORMANCE_SUITE(MoveTest);

TEST_P(MoveTest, OnesIntoFloat16SumToSixAndEmptyTheSource) {
  const Tensor source = Upload(client_, BytesOf(std::vector<float>(6, 1)), {2, 3}, DType::kFloat32);
  const Tensor destination = Must(client_.Zeros({2, 3}, DType::kFloat16));
  Must(client_.Move(source, destination));
  float sum = 0;
  for (const uint16_t code : Values<uint16_t>(destination)) {
    sum += OracleDecode(DType::kFloat16, code);
  }
  EXPECT_EQ(sum, 6);
  EXPECT_EQ(source.numel(), 0);
  EXPECT_EQ(source.shape(), Shape{0});
  EXPECT_EQ(source.dtype(), DType::kFloat32);
  EXPECT_THAT(client_.Move(source, destination), IsInvalid("float32[0] into float16[2,3]"));
}

TEST_P(MoveTest, RoundsALargeTensorToNearestEvenInsideItsView) {
  const int64_t count = FullSize() ? 100'000'000 : 8 * kMiB + 5;
  const Bytes bytes = RandomBytes(4 * count, 7);
  const Tensor whole = Guarded(client_, {count + 2}, DType::kBFloat16);
  Must(
      client_.Move(Upload(client_, bytes, {count}, DType::kFloat32), Must(whole.View(1, {count}))));
  const std::vector<uint16_t> result = Values<uint16_t>(whole);
  EXPECT_EQ(result.front(), 0xA5A5);
  EXPECT_EQ(result.back(), 0xA5A5);
  for (int64_t i = 0; i < count; ++i) {
    const float value = std::bit_cast<float>(CodeAt(DType::kFloat32, bytes.data(), i));
    ASSERT_TRUE(SameFloat(DType::kBFloat16, result[i + 1], OracleEncode(DType::kBFloat16, value)))
        << i;
  }
}

TEST_P(MoveTest, Broadcasts) {
  const auto moved = [&](std::vector<int32_t> values, const Shape& from, const Shape& to) {
    const Tensor destination = Guarded(client_, to, DType::kFloat64);
    Must(client_.Move(Upload(client_, BytesOf(values), from, DType::kInt32), destination));
    return Values<double>(destination);
  };
  EXPECT_THAT(moved({1, 2, 3}, {3}, {2, 3}), ElementsAre(1, 2, 3, 1, 2, 3));
  EXPECT_THAT(moved({1, 2}, {2, 1}, {2, 3}), ElementsAre(1, 1, 1, 2, 2, 2));
  EXPECT_THAT(moved({9}, {}, {2}), ElementsAre(9, 9));
  EXPECT_THAT(moved({9}, {}, {}), ElementsAre(9));
  EXPECT_THAT(moved({9}, {1}, {0}), ElementsAre());
}

TEST_P(MoveTest, AFailedMoveChangesNothing) {
  const Tensor source = Guarded(client_, {2, 3}, DType::kInt8);
  for (const Shape& shape : {Shape{6}, Shape{3, 2}, Shape{3}}) {
    const Tensor destination = Guarded(client_, shape, DType::kInt64);
    EXPECT_THAT(client_.Move(source, destination), IsInvalid("int8[2,3]", FormatShape(shape)));
    EXPECT_TRUE(IsUntouched(destination));
  }
  const Tensor row = Must(source.View(0, {3}));
  EXPECT_THAT(client_.Move(row, Guarded(client_, {3}, DType::kInt8)), IsInvalid("is a view"));
  EXPECT_THAT(client_.Move(source, row), IsInvalid("view of the source"));
  EXPECT_THAT(source.To("cuda:999"), Fails(absl::StatusCode::kUnavailable, "cuda:999"));
  EXPECT_EQ(source.shape(), (Shape{2, 3}));
  EXPECT_TRUE(IsUntouched(source));
}

TEST_P(MoveTest, OntoItselfOrItsOwnDeviceDoesNothing) {
  const Tensor tensor = Upload<int8_t>(client_, {1, 2, 3}, DType::kInt8);
  EXPECT_OK(client_.Move(tensor, tensor));
  EXPECT_OK(tensor.To(client_.device()));
  EXPECT_THAT(Values<int8_t>(tensor), ElementsAre(1, 2, 3));
}

TEST_P(MoveTest, BothTensorsKeepTheirShards) {
  const Shard first = {{4, 3}, {2, 0}}, second = {{2, 9}, {0, 6}};
  const Tensor source = Must(client_.Zeros({2, 3}, DType::kFloat32, {.shard = first}));
  const Tensor destination = Must(client_.Zeros({2, 3}, DType::kFloat16, {.shard = second}));
  Must(client_.Move(source, destination));
  Must(destination.To("cpu"));
  EXPECT_EQ(source.shard(), first);
  EXPECT_EQ(destination.shard(), second);
}

TEST_P(MoveTest, ReturnsTheSourcesMemory) {
  const auto cluster = StartCluster(1, {MemoryLimitFlag() + "=64M"});
  const DeviceClient client = ConnectTo(*cluster);
  const Tensor source = Guarded(client, {10 * kMiB}, DType::kFloat32);
  const Tensor destination = Must(client.Empty({10 * kMiB}, DType::kFloat16));
  EXPECT_THAT(client.Empty({40 * kMiB}, DType::kUInt8),
              Fails(absl::StatusCode::kResourceExhausted));
  Must(client.Move(source, destination));
  EXPECT_OK(client.Empty({44 * kMiB}, DType::kUInt8));
}

}  // namespace
}  // namespace ferry
