// Moves between devices. The first four are ColossalAI's.
#include "core/limits.h"
#include "tests/harness/float_oracle.h"
#include "tests/harness/gpu_job.h"

namespace ferry {
namespace {

using enum DType;

class GpuMoveTest : public testing::TestWithParam<Access> {
 protected:
  // The host and the node's GPUs. In the simulator, node 0's have a link and node 1's none.
  std::vector<DeviceClient> DevicesOf(int node) {
    const Client client = Connect(SharedCluster(), node, GetParam());
    std::vector<DeviceClient> devices = {{client, "cpu"}};
    for (const auto places = PlaceRanks({node, node}, "gloo"); const Place& place : *places) {
      const std::string device = place.Device(GetParam());
      if (device != devices.back().device()) devices.emplace_back(client, device);
    }
    return devices;
  }

  const DeviceClient gpu_ = Connect(SharedCluster(), Place::FirstOn(0), GetParam());
  const DeviceClient host_{gpu_, "cpu"};
  const Bytes ones_ = BytesOf(std::vector<float>(6, 1));
  const Bytes half_ones_ = BytesOf(std::vector<uint16_t>(6, 0x3C00));
};
INSTANTIATE_TEST_SUITE_P(, GpuMoveTest, testing::Values(Access::kLocal, Access::kRemote));

TEST_P(GpuMoveTest, GpuToHost) {
  const Tensor source = Upload(gpu_, ones_, {2, 3}, kFloat32);
  const Tensor destination = Must(host_.Zeros({2, 3}, kFloat32));
  Must(gpu_.Move(source, destination));
  EXPECT_EQ(Download(destination), ones_);
  EXPECT_EQ(destination.device(), "cpu");
}

TEST_P(GpuMoveTest, HostFloat32ToGpuFloat16LeavesTheSourceEmpty) {
  const Tensor source = Upload(host_, ones_, {2, 3}, kFloat32);
  const Tensor destination = Must(gpu_.Zeros({2, 3}, kFloat16));
  Must(gpu_.Move(source, destination));
  EXPECT_EQ(Download(destination), half_ones_);
  EXPECT_EQ(source.numel(), 0);
}

TEST_P(GpuMoveTest, BetweenShardedTensors) {
  const Shard shard = {{4, 3}, {2, 0}};
  const Tensor source = Must(host_.FromBytes(ones_.data(), 24, {2, 3}, kFloat32, {.shard = shard}));
  const Tensor destination = Must(gpu_.Zeros({2, 3}, kFloat16, {.shard = shard}));
  Must(gpu_.Move(source, destination));
  EXPECT_EQ(Download(destination), half_ones_);
  EXPECT_EQ(source.numel(), 0);
  EXPECT_EQ(destination.shard(), shard);
}

TEST_P(GpuMoveTest, InPlaceFromGpuToHost) {
  const Tensor tensor = Upload(gpu_, ones_, {2, 3}, kFloat32);
  Must(tensor.To("cpu"));
  EXPECT_EQ(tensor.device(), "cpu");
  EXPECT_EQ(Download(tensor), ones_);
}

TEST_P(GpuMoveTest, InPlaceReallyMovesTheMemory) {
  const std::vector<DeviceClient> devices = DevicesOf(0);
  const int64_t size = 9 * kMiB + 1;
  const Bytes bytes = RandomBytes(size, 1);
  const Tensor tensor = Upload(devices[0], bytes, kUInt8);
  for (size_t i = 1; i < devices.size(); ++i) {
    Must(tensor.To(devices[i].device()));
    EXPECT_EQ(tensor.device(), devices[i].device());
    EXPECT_TRUE(StatusBecomes(gpu_, [&](auto& status) {
      return MemoryOn(status, devices[i].device()).used_bytes() == size &&
             MemoryOn(status, devices[i - 1].device()).used_bytes() == 0;
    }));
    EXPECT_TRUE(SameBytes(Download(tensor), bytes));
  }
}

TEST_P(GpuMoveTest, CastsInManyChunksBetweenAnyTwoDevices) {
  const int64_t count = 4 * kMiB + 3;
  std::vector<float> values(count);
  std::vector<uint16_t> codes(count);
  for (int64_t i = 0; i < count; ++i) {
    codes[i] = i * 7919 % 30'011;
    values[i] = OracleDecode(kBFloat16, codes[i]);
  }
  const Bytes wide = BytesOf(values), narrow = BytesOf(codes);
  const std::vector<DeviceClient> devices = DevicesOf(GetParam() == Access::kLocal ? 1 : 0);
  for (const DeviceClient& from : devices) {
    for (const DeviceClient& to : devices) {
      if (&from == &to) continue;
      SCOPED_TRACE(from.device() + " to " + to.device());
      const Tensor guarded = Guarded(to, {count + 2}, kBFloat16),
                   there = Must(guarded.View(1, {count}));
      const Tensor back = Must(from.Empty({count}, kFloat32));
      Must(to.Move(Upload(from, wide, kFloat32), there));
      Must(to.Copy(there, back));
      EXPECT_TRUE(SameBytes(Download(there), narrow));
      EXPECT_TRUE(SameBytes(Download(back), wide));
      EXPECT_TRUE(IsUntouched(Must(guarded.View(0, {}))));
      EXPECT_TRUE(IsUntouched(Must(guarded.View(count + 1, {}))));
    }
  }
}

TEST_P(GpuMoveTest, BroadcastsBetweenAnyTwoDevices) {
  const std::vector<DeviceClient> devices = DevicesOf(0);
  for (const DeviceClient& from : devices) {
    for (const DeviceClient& to : devices) {
      const Tensor destination = Guarded(to, {2, 3}, kFloat64);
      Must(to.Move(Upload(from, BytesOf<int16_t>({1, 2}), {2, 1}, kInt16), destination));
      EXPECT_THAT(Values<double>(destination), testing::ElementsAre(1, 1, 1, 2, 2, 2));
    }
  }
}

TEST_P(GpuMoveTest, OtherOpsStayWithinADevice) {
  const Tensor codes = Guarded(host_, {6}, kUInt8);
  EXPECT_THAT(gpu_.ConvertFp8(Upload(gpu_, ones_, kFloat32), codes),
              IsInvalid("source is on cuda:0", "destination on cpu"));
  EXPECT_TRUE(IsUntouched(codes));
}

}  // namespace
}  // namespace ferry
