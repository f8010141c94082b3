// A trainer's view of GPU memory, and the order of its stream and the daemon's work. A stream that
// is held stands for one that is far behind its host.
#include "core/limits.h"
#include "tests/harness/gpu_job.h"

namespace ferry {
namespace {

using absl::StatusCode;

constexpr std::byte kOld{1}, kNew{2};
constexpr auto kAMoment = std::chrono::milliseconds(50);

class StreamTest : public testing::Test {
 protected:
  // Runs `call` while the stream is held, with a write to `data` queued in it.
  void CallBehindAWrite(void* data, const std::function<absl::Status()>& call) {
    gpu_.stream.Hold();
    gpu_.stream.Fill(data, kNew, kSize);
    auto calling = std::async(std::launch::async, call);
    EXPECT_EQ(calling.wait_for(kAMoment), std::future_status::timeout);
    gpu_.stream.Release();
    Must(calling.get());
  }

  static constexpr int64_t kSize = 1000;
  const Bytes old_ = Bytes(kSize, kOld), new_ = Bytes(kSize, kNew);
  GpuRank gpu_{SharedCluster(), Place::FirstOn(1)};
  const DeviceClient& client_ = gpu_.client;
  const Tensor copy_ = Guarded(client_, {kSize}, DType::kUInt8);
};

TEST_F(StreamTest, AMappingIsTheTensorItselfOnTheGpuThatThisProcessMeans) {
  const Tensor tensor = Upload(client_, old_, DType::kUInt8);
  const Mapping mapping = Must(tensor.Map());
  EXPECT_EQ(mapping.gpu(), Place::FirstOn(1).gpu);
  EXPECT_EQ(gpu_.stream.Read(mapping.data(), kSize), old_);
  Must(tensor.Write(new_.data(), kSize));
  EXPECT_EQ(gpu_.stream.Read(mapping.data(), kSize), new_);

  // As an array it is used in place, with nothing staged.
  const std::string device = Place::FirstOn(1).Device(Access::kRemote);
  Must(client_.Copy(Array{.data = mapping.data(), .shape = {kSize}, .gpu = mapping.gpu()}, copy_));
  EXPECT_EQ(Download(copy_), new_);
  EXPECT_TRUE(StatusBecomes(
      client_, [&](auto& status) { return MemoryOn(status, device).used_bytes() == 2 * kSize; }));
}

TEST_F(StreamTest, AnOpComesAfterTheStreamsWritesToAnArray) {
  const Array array = gpu_.Own(old_, DType::kUInt8);
  Must(client_.Copy(array, copy_));
  CallBehindAWrite(array.data, [&] { return client_.Copy(array, copy_); });
  EXPECT_EQ(Download(copy_), new_);
}

TEST_F(StreamTest, APublishComesAfterTheStreamsWritesAndAFetchBeforeItsReads) {
  const Array array = gpu_.Own(old_, DType::kUInt8);
  const StateDict state = {{"w", array}};
  const std::string model = NewGroupName();
  Must(Must(client_.Publish(model, state, {})).Wait());
  for (const std::string& device : {std::string("cpu"), client_.device()}) {
    Task commit;
    CallBehindAWrite(array.data, [&] {
      commit = Must(client_.Publish(model, state, {.device = device}));
      return absl::OkStatus();
    });
    gpu_.stream.Fill(array.data, kOld, kSize);
    Must(commit.Wait());
    Must(client_.Fetch(model, {.into = &state}));
    EXPECT_EQ(gpu_.Read(array), new_);
    gpu_.stream.Fill(array.data, kOld, kSize);
  }
  EXPECT_EQ(gpu_.Read(array), old_);  // Also keeps the array until its stream is done with it.
  Must(client_.Drop(model));
}

TEST_F(StreamTest, AStateDictOfAnyStridesAndDevicesIsCastOnItsWay) {
  const Array masters = gpu_.Own<float>({1, 2, 3, 4}, DType::kFloat32);
  Array columns = masters;
  columns.shape = {2, 2};
  columns.strides = {1, 2};
  float on_host = 5;
  const std::string model = NewGroupName();
  for (const std::string& device : {std::string("cpu"), client_.device()}) {
    const StateDict state = {
        {"a", masters}, {"h", Array{&on_host, DType::kFloat32}}, {"t", columns}};
    const PublishOptions options = {.device = device, .dtypes = {{"**", DType::kBFloat16}}};
    Must(Must(client_.Publish(model, state, options)).Wait());
    const Array first = gpu_.Own<uint16_t>({0, 0, 0, 0}, DType::kBFloat16);
    Array second = gpu_.Own<float>({0, 0, 0, 0}, DType::kFloat32);
    second.shape = {2, 2};
    second.strides = {1, 2};
    float back = 0;
    const StateDict into = {{"a", first}, {"h", Array{&back, DType::kFloat32}}, {"t", second}};
    Must(client_.Fetch(model, {.into = &into}));
    EXPECT_EQ(gpu_.Read(first), BytesOf<uint16_t>({0x3F80, 0x4000, 0x4040, 0x4080}));
    EXPECT_EQ(gpu_.Read(second), BytesOf<float>({1, 2, 3, 4}));
    EXPECT_EQ(back, 5);
  }
  Must(client_.Drop(model));
}

TEST_F(StreamTest, EveryUseOfAMappedTensorComesAfterTheStreamsWrites) {
  const std::vector<Interval> all = {{0, kSize}};
  const std::vector<std::function<Bytes(const Tensor&)>> uses = {
      [](auto& tensor) { return Download(tensor); },
      [&](auto& tensor) { return Download(Must(client_.SliceIntervals(tensor, all))); },
      [&](auto& tensor) { return Must(client_.Move(tensor, copy_)), Download(copy_); },
      [](auto& tensor) { return Must(tensor.To("cpu")), Download(tensor); }};
  for (const auto& use : uses) {
    const Tensor tensor = Upload(client_, old_, DType::kUInt8);
    const Mapping mapping = Must(tensor.Map());
    Must(client_.Move(tensor, tensor));
    Bytes seen;
    CallBehindAWrite(mapping.data(), [&] { return seen = use(tensor), absl::OkStatus(); });
    EXPECT_EQ(seen, new_);
  }
}

TEST_F(StreamTest, AnOutputIsNotWrittenUnderTheStreamsReads) {
  const Array out = gpu_.Own(old_, DType::kUInt8), saved = gpu_.Own(new_, DType::kUInt8);
  Must(client_.Copy(copy_, gpu_.Own(old_, DType::kUInt8)));
  gpu_.stream.Hold();
  gpu_.stream.Copy(saved.data, out.data, kSize);
  auto copying = std::async(std::launch::async, [&] { return client_.Copy(copy_, out); });
  EXPECT_EQ(copying.wait_for(kAMoment), std::future_status::timeout);
  gpu_.stream.Release();
  Must(copying.get());
  EXPECT_EQ(gpu_.Read(saved), old_);
  EXPECT_EQ(gpu_.Read(out), Bytes(kSize, kGuard));
}

TEST_F(StreamTest, MemoryIsNotReusedWhileTheStreamHasWorkOnIt) {
  for (const int64_t size : {kSize, 5 * kMiB}) {
    {
      const Tensor dropped = Must(client_.Empty({size}, DType::kUInt8));
      const Mapping mapping = Must(dropped.Map());
      gpu_.stream.Hold();
      gpu_.stream.Fill(mapping.data(), kNew, size);
    }
    const Tensor next = Must(client_.Zeros({size}, DType::kUInt8));
    gpu_.stream.Release();
    gpu_.stream.Read(nullptr, 0);
    EXPECT_TRUE(SameBytes(Download(next), Bytes(size)));
  }
}

TEST_F(StreamTest, ADroppedViewsMemoryServesTheNextAllocationInNeed) {
  const auto cluster = StartCluster(1, {"--gpu_memory_limit=64M"});
  const GpuRank gpu(*cluster, Place::FirstOn(0));
  for (int i = 0; i < 5; ++i) {
    const Mapping mapping = Must(Must(gpu.client.Empty({40 * kMiB}, DType::kUInt8)).Map());
    gpu.stream.Fill(mapping.data(), kNew, mapping.size());
  }
  EXPECT_THAT(gpu.client.Empty({66 * kMiB}, DType::kUInt8),
              Fails(StatusCode::kResourceExhausted, "cuda:0", "--gpu_memory_limit"));
}

TEST_F(StreamTest, AViewOutlivesItsClient) {
  const Mapping mapping = Must(Upload(client_, old_, DType::kUInt8).Map());
  client_.Close();
  const GpuRank other(SharedCluster(), Place::FirstOn(1));
  const Tensor others = Upload(other.client, new_, DType::kUInt8);
  EXPECT_EQ(gpu_.stream.Read(mapping.data(), kSize), old_);
}

TEST_F(StreamTest, AStreamThatNeverArrivesTimesOutAndHoldsUpNoOneElse) {
  const Group group = Must(client_.JoinGroup(NewGroupName(), 0, 1, {"gloo"}));
  const Array array = gpu_.Own(old_, DType::kUInt8);
  Must(group.AllReduce(array));
  gpu_.stream.Hold();
  EXPECT_THAT(group.AllReduce(array, Reduction::kSum, {.timeout = absl::Milliseconds(100)}),
              Fails(StatusCode::kDeadlineExceeded, "100ms"));
  EXPECT_EQ(Download(Upload(client_, new_, DType::kUInt8)), new_);
  gpu_.stream.Release();
}

TEST_F(StreamTest, WhatCannotBeOrderedIsRefused) {
  const Array array = gpu_.Own(old_, DType::kUInt8);
  Must(client_.Copy(array, copy_));
  gpu_.stream.Capture([&] { EXPECT_THAT(client_.Copy(array, copy_), IsInvalid("CUDA graph")); });

  const Client remote = Connect(SharedCluster(), 1, Access::kRemote);
  EXPECT_THAT(remote.FromArray(array), IsInvalid(array.device(), "remote", "copy it to the CPU"));
}

}  // namespace
}  // namespace ferry
