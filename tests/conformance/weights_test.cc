#include <future>
#include "tests/conformance/conformance.h"
#include "tests/harness/random_layouts.h"
#include "tests/harness/scaled_oracle.h"
#include "tests/harness/trainer.h"

namespace ferry {
namespace {

class WeightsTest : public ConformanceTest {
 protected:
  DeviceClient On(int node) const {
    return Connect(SharedCluster(), Place::FirstOn(node % SharedNodeCount()), GetParam());
  }

  void TearDown() override { client_.Drop(model_).IgnoreError(); }

  const std::string model_ = NewGroupName();
};
FERRY_CONFORMANCE_SUITE(WeightsTest);

// Each element's number is its own, whatever the layout.
std::vector<int32_t> Expected(std::vector<int32_t> values, int32_t added) {
  for (int32_t& value : values)
    value = value == kPadding ? 0 : value + (value % 7 == 0 ? added : 0);
  return values;
}

TEST_P(WeightsTest, AWaitingReaderFollowsARollbackToATag) {
  const DeviceClient trainer = On(0), reader = On(1);
  v1::VersionInfo newest;
  for (const int32_t version : {1, 2, 3, 4}) {
    const StateDict state = {{"w", Upload(trainer, BytesOf<int32_t>({version}), DType::kInt32)}};
    const PublishOptions options = {.version = version,
                                    .files = {{"step", std::to_string(version)}}};
    newest = Must(Must(trainer.Publish(model_, state, options)).WaitForVersion());
    if (version == 1) Must(trainer.Tag(model_, "best", newest));
  }
  const Tensor weight = Upload(reader, BytesOf<int32_t>({0}), DType::kInt32);
  const StateDict into = {{"w", weight}};
  const PendingFetch pending =
      reader.StartFetch(model_, {.newer_than = newest.serial(), .into = &into, .reader = "r"});
  std::promise<void> ended;
  pending.task().OnDone([&] { ended.set_value(); });
  const v1::VersionInfo restored = Must(trainer.RollBack(model_, VersionRef::Tagged("best")));
  ASSERT_EQ(ended.get_future().wait_for(std::chrono::seconds(60)), std::future_status::ready);
  EXPECT_EQ(Download(weight), BytesOf<int32_t>({0}));
  EXPECT_TRUE(Must(trainer.Readers(model_)).empty());
  EXPECT_EQ(Must(pending.Finish()).info().serial(), restored.serial());
  EXPECT_EQ(Download(weight), BytesOf<int32_t>({1}));
  EXPECT_EQ(Must(trainer.WaitForReaders(model_, restored.serial())).at(0).name(), "r");
  EXPECT_EQ(Must(reader.FetchFiles(model_)), (SmallFiles{{"step", "1"}}));
}

TEST_P(WeightsTest, AnyLayoutReachesAnyOtherAndThenItsChanges) {
  const std::array clients = {On(0), On(1), On(2)};
  for (int seed = 0; seed < (OnGpus() ? 4 : 40); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    std::vector<TensorSpec> tensors = RandomTensors(random);
    tensors.push_back({"never empty", DType::kInt32, {3}});  // An empty version is refused.
    const FilledLayout source = RandomLayout(tensors, /*complete=*/true, random);
    const FilledLayout target = RandomLayout(tensors, /*complete=*/false, random);
    const int size = static_cast<int>(source.layout.ranks.size());
    for (int version : {2 * seed, 2 * seed + 1}) {
      Task commit;
      for (int rank = 0; const RankLayout& own : source.layout.ranks) {
        const DeviceClient& client = clients[own.node];
        StateDict state;
        for (size_t i = 0; const TensorSpec& buffer : own.buffers) {
          const Bytes bytes = BytesOf(Expected(source.contents[rank][i++], version));
          state.push_back({buffer.name, Upload(client, bytes, buffer.shape, buffer.dtype)});
        }
        commit = Must(client.Publish(model_, state,
                                     {.version = version,
                                      .rank = rank++,
                                      .size = size,
                                      .layout = &source.layout,
                                      .device = client.device(),
                                      .run = "one"}));
      }
      Must(commit.Wait());

      for (int rank = 0; const RankLayout& own : target.layout.ranks) {
        const DeviceClient& client = clients[own.node];
        const Fetched got = Must(client.Fetch(
            model_, {.layout = &target.layout, .rank = rank, .device = client.device()}));
        EXPECT_EQ(got.info().version(), version);
        StateDict into;
        for (const TensorSpec& buffer : own.buffers) {
          into.push_back({buffer.name, Guarded(client, buffer.shape, buffer.dtype)});
        }
        Must(client.Fetch(model_, {.into = &into, .layout = &target.layout, .rank = rank}));
        for (size_t i = 0; const auto& contents : target.contents[rank++]) {
          const Weight& filled = into[i++];
          EXPECT_EQ(Values<int32_t>(Must(got.Get(filled.name))), Expected(contents, version));
          EXPECT_EQ(Values<int32_t>(std::get<Tensor>(filled.tensor)), Expected(contents, version));
        }
      }
    }
  }
}

TEST_P(WeightsTest, BlocksThatSpanRanksAndNodesGetTheOraclesScales) {
  const ScaledCase test = MakeScaledCase(DType::kBFloat16, {300, 200}, {.block = {{128, 128}}}, 1);
  Task commit;
  for (int rank = 0; rank < 3; ++rank) {
    const DeviceClient client = On(rank);
    const auto first = test.values.begin() + rank * 100 * 200 * 2;
    const Weight rows = {
        "q.weight", Upload(client, Bytes(first, first + 100 * 200 * 2), {100, 200}, test.dtype),
        Shard{test.shape, {rank * 100, 0}}};
    commit = Must(client.Publish(model_, {rows}, {.rank = rank, .size = 3, .run = "one"}));
  }
  Must(commit.Wait());
  const Fetched got = Must(
      client_.Fetch(model_, {.device = client_.device(), .quantize = Quantization::kFp8Block}));
  EXPECT_EQ(Must(got.Get("q.weight_scale_inv")).shape(), (Shape{3, 2}));
  EXPECT_TRUE(SameBytes(Download(Must(got.Get("q.weight_scale_inv"))), test.scales));
  EXPECT_TRUE(SameBytes(Download(Must(got.Get("q.weight"))), test.codes));
}

TEST_P(WeightsTest, VersionsArePrefetchedListedAndDropped) {
  const Tensor masters = Upload<float>(client_, {1, 2.5}, DType::kFloat32);
  for (const int version : {5, 6, 7}) {
    const PublishOptions options = {
        .version = version, .metadata = "note", .dtypes = {{"w", DType::kBFloat16}}};
    Must(Must(client_.Publish(model_, {{"w", masters}}, options)).Wait());
  }
  const DeviceClient reader = On(1);
  Must(Must(reader.Prefetch(model_)).Wait());
  const Fetched got = Must(reader.Fetch(model_));
  EXPECT_EQ(got.bytes_received(), 0);
  EXPECT_EQ(got.info().metadata(), "note");
  EXPECT_THAT(got.Get("v").status(), testing::Truly(absl::IsNotFound));

  EXPECT_EQ(Must(reader.Drop(model_, 7)).size(), 1);
  const std::vector<v1::VersionInfo> left = Must(client_.Versions(model_));
  ASSERT_EQ(left.size(), 1);
  EXPECT_EQ(left[0].version(), 6);
  EXPECT_LT(left[0].serial(), got.info().serial());
  EXPECT_EQ(Values<uint16_t>(Must(got.Get("w"))), (std::vector<uint16_t>{0x3F80, 0x4020}));
}

}  // namespace
}  // namespace ferry
