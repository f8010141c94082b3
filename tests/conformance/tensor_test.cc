#include <thread>

#include "core/limits.h"
#include "tests/conformance/conformance.h"

namespace ferry {
namespace {

using absl::StatusCode;
using testing::ElementsAre;

using TensorTest = ConformanceTest;
FERRY_CONFORMANCE_SUITE(TensorTest);

TEST_P(TensorTest, HoldsEveryDTypeAndShape) {
  for (const DType dtype : AllDTypes()) {
    for (const Shape& shape : {Shape{}, Shape{0}, Shape{1, 0, 2}, Shape{3, 5}, Shape(16, 1)}) {
      const Bytes bytes = RandomBytes(ElementCount(shape) * SizeOf(dtype), 5);
      const Tensor tensor = Upload(client_, bytes, shape, dtype);
      EXPECT_EQ(tensor.dtype(), dtype);
      EXPECT_EQ(tensor.shape(), shape);
      EXPECT_EQ(tensor.device(), client_.device());
      EXPECT_TRUE(SameBytes(Download(tensor), bytes));
    }
  }
}

TEST_P(TensorTest, CarriesMoreThanAMessageHolds) {
  const int64_t size = (FullSize() ? 4 * kGiB : 70 * kMiB) + 3;
  const Bytes bytes = RandomBytes(size, 6);
  EXPECT_TRUE(SameBytes(Download(Upload(client_, bytes, {size}, DType::kUInt8)), bytes));
}

TEST_P(TensorTest, ReachesBytesPastTwoGiB) {
  const Tensor tensor = Must(client_.Zeros({2 * kGiB + 16}, DType::kUInt8));
  Must(Must(tensor.View(2 * kGiB - 1, {3})).Write("\1\2\3", 3));
  EXPECT_THAT(Values<uint8_t>(Must(tensor.View(2 * kGiB - 2, {5}))), ElementsAre(0, 1, 2, 3, 0));
}

TEST_P(TensorTest, ZerosAreZeroInRecycledMemory) {
  for (const int64_t size : {int64_t{100}, 5 * kMiB}) {
    Guarded(client_, {size}, DType::kUInt8);
    EXPECT_TRUE(SameBytes(Download(Must(client_.Zeros({size}, DType::kUInt8))), Bytes(size)));
  }
}

TEST_P(TensorTest, NeverShowsAnotherClientsOldBytes) {
  Guarded(client_, {5 * kMiB}, DType::kUInt8);
  const DeviceClient other = ConnectTo(SharedCluster());
  EXPECT_TRUE(SameBytes(Download(Must(other.Empty({5 * kMiB}, DType::kUInt8))), Bytes(5 * kMiB)));
}

TEST_P(TensorTest, ViewsShareTheBytes) {
  const Tensor tensor = Upload<int16_t>(client_, {0, 1, 2, 3, 4, 5}, DType::kInt16);
  const Tensor inner = Must(Must(tensor.View(1, {2, 2})).View(2, {}));
  const int16_t value = -1;
  Must(inner.Write(&value, 2));
  EXPECT_THAT(Values<int16_t>(tensor), ElementsAre(0, 1, 2, -1, 4, 5));
  EXPECT_THAT(tensor.View(3, {4}), IsInvalid("4 elements at offset 3", "6"));
  EXPECT_THAT(tensor.View(-1, {1}), IsInvalid("offset -1"));
}

TEST_P(TensorTest, RefusesBadRequestsByName) {
  const DType f32 = DType::kFloat32;
  EXPECT_THAT(client_.Empty({2, -3}, f32), IsInvalid("[2,-3]"));
  EXPECT_THAT(client_.Empty(Shape(17, 1), f32), IsInvalid("17 dimensions", "16"));
  EXPECT_THAT(client_.Empty({kGiB, 0, kGiB, kGiB}, f32), IsInvalid("2^58"));
  EXPECT_THAT(client_.Empty({1}, static_cast<DType>(99)), IsInvalid("99 is not a dtype"));
  EXPECT_THAT(client_.Empty({1}, f32, {.device = "gpu"}), IsInvalid("'gpu'", "cuda:N"));
  EXPECT_THAT(client_.Empty({1}, f32, {.device = "cuda:999"}),
              Fails(StatusCode::kUnavailable, "cuda:999", "cpu"));
  EXPECT_THAT(client_.Empty({4}, f32, {.shard = Shard{{6}, {3}}}), IsInvalid("does not fit"));
  EXPECT_THAT(client_.Empty({4}, f32, {.shard = Shard{{6, 1}, {0}}}), IsInvalid("each dimension"));
  EXPECT_THAT(client_.FromBytes("abc", 3, {1}, f32), IsInvalid("3 bytes", "float32[1] has 4"));
  EXPECT_THAT(client_.Empty({kGiB, kMiB}, f32), Fails(StatusCode::kResourceExhausted, "4 PiB"));
}

TEST_P(TensorTest, AFreedTensorOrAClosedClientIsAnError) {
  const Tensor freed = Guarded(client_, {1}, DType::kUInt8),
               kept = Guarded(client_, {1}, DType::kUInt8);
  EXPECT_OK(freed.Free());
  EXPECT_OK(freed.Free());
  char byte = 0;
  EXPECT_THAT(freed.Read(&byte, 1), Fails(StatusCode::kNotFound, "freed"));
  EXPECT_THAT(Connect(SharedCluster(), 1).Move(kept, kept), IsInvalid("another client"));
  client_.Close();
  EXPECT_THAT(kept.Read(&byte, 1), Fails(StatusCode::kUnavailable, "closed"));
}

TEST_P(TensorTest, TheBudgetIsSharedAndComesBack) {
  const auto cluster = StartCluster(1, {MemoryLimitFlag() + "=64M"});
  const DeviceClient first = ConnectTo(*cluster), second = ConnectTo(*cluster);
  const Tensor large = Guarded(first, {40 * kMiB}, DType::kUInt8);
  EXPECT_THAT(
      second.Empty({30 * kMiB}, DType::kUInt8),
      Fails(StatusCode::kResourceExhausted, "30 MiB", "40 MiB of 64 MiB", MemoryLimitFlag()));
  Must(large.Free());
  const Tensor all = Guarded(second, {64 * kMiB}, DType::kUInt8);

  second.Close();
  EXPECT_TRUE(StatusBecomes(
      first, [&](auto& status) { return MemoryOn(status, first.device()).reserved_bytes() == 0; }));
}

TEST_P(TensorTest, ServesSeveralThreadsOfOneClient) {
  std::vector<std::jthread> threads;
  for (int seed = 0; seed < 4; ++seed) {
    threads.emplace_back([&, seed] {
      for (int i = 0; i < 50; ++i) {
        const Bytes bytes = RandomBytes(1 + i * 997, seed);
        const Tensor out = Must(client_.Empty({std::ssize(bytes)}, DType::kUInt8));
        EXPECT_OK(client_.Move(Upload(client_, bytes, DType::kUInt8), out));
        EXPECT_TRUE(SameBytes(Download(out), bytes));
      }
    });
  }
}

TEST(MappingTest, IsTheTensorItself) {
  const Client client = Connect(SharedCluster());
  const Tensor from = Must(client.Zeros({2}, DType::kInt32)),
               to = Must(client.Zeros({2}, DType::kFloat32));
  const Mapping result = Must(to.Map());
  Must(from.Map()).As<int32_t>()[1] = 7;
  Must(client.Move(from, to));
  EXPECT_THAT(result.As<float>(), ElementsAre(0, 7));
  EXPECT_THAT(Must(Connect(SharedCluster(), 0, Access::kRemote).Zeros({1}, DType::kInt8)).Map(),
              IsInvalid("Read and Write"));
}

TEST(MappingTest, KeepsItsBytesAfterTheTensorAndTheClientHaveGone) {
  const auto cluster = StartCluster(1);
  const Client observer = Connect(*cluster), client = Connect(*cluster);
  const Tensor tensor = Guarded(client, {1000}, DType::kUInt8);
  std::optional<Mapping> mapping = Must(tensor.Map());
  Must(tensor.Free());
  const Tensor next = Must(client.Zeros({1000}, DType::kUInt8));
  client.Close();

  EXPECT_TRUE(
      StatusBecomes(observer, [](auto& status) { return status.memory(0).used_bytes() == 1000; }));
  EXPECT_THAT(mapping->As<std::byte>(), testing::Each(kGuard));
  mapping.reset();
  EXPECT_TRUE(
      StatusBecomes(observer, [](auto& status) { return status.memory(0).reserved_bytes() == 0; }));
}

}  // namespace
}  // namespace ferry
