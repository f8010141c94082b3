// What an op costs in the daemon's calls to the driver, and in hand-offs between its threads.
#include <thread>

#include "core/limits.h"
#include "server/device/cuda/issuer.h"
#include "tests/gpu_sim/sim_cluster.h"

namespace ferry {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::Key;
using testing::Pair;

TEST(CountTest, OpsOnAClientsOwnArraysNeverReachTheDaemon) {
  const SimCluster sim;
  const GpuRank rank(*sim, {.node = 0, .gpu = 0});
  const Array wide = rank.Own<float>({448, -2, 1, 0}, DType::kFloat32);
  const Array codes = rank.Own<uint8_t>({9, 9, 9, 9}, DType::kUInt8);
  const Array scale = rank.Own<float>({7}, DType::kFloat32);
  const Array back = rank.Own<float>({9, 9, 9, 9}, DType::kFloat32);
  const Array integers = rank.Own<int16_t>({9, 9, 9, 9}, DType::kInt16);
  const auto run_all = [&] {
    Must(rank.client.ConvertFp8(wide, codes));
    Must(rank.client.QuantizeFp8(wide, codes, scale, {}));
    Must(rank.client.DequantizeFp8(codes, scale, back, {}));
    Must(rank.client.Copy(back, integers));
  };
  EXPECT_THAT(sim.Tally(0, run_all), IsEmpty());
  EXPECT_FALSE(Maps(sim.pid(0), "gpu-sim-memory"));
  EXPECT_EQ(rank.Read(integers), BytesOf(std::vector<int16_t>{448, -2, 1, 0}));
}

TEST(CountTest, TheDaemonPollsAnEventOnlyIfTheCallersStreamIsBusy) {
  const SimCluster sim;
  GpuRank rank(*sim, {.node = 0, .gpu = 0});
  const Tensor wide = Upload<float>(rank.client, {1, 2}, DType::kFloat32);
  const Tensor codes = Guarded(rank.client, {2}, DType::kUInt8);
  const Mapping view = Must(wide.Map());
  const auto convert = [&] { Must(rank.client.ConvertFp8(wide, codes)); };
  convert();
  EXPECT_THAT(sim.Tally(0, convert), ElementsAre(Pair("launches", 1)));

  rank.stream.Hold();
  const auto convert_behind_work = [&] {
    const std::jthread caller(convert);
    EXPECT_TRUE(sim.Meets(0, "tally"));
    rank.stream.Release();
  };
  EXPECT_THAT(sim.Tally(0, convert_behind_work), Contains(Key("event_queries")));
}

TEST(CountTest, AMoveBetweenGpusIsOnePeerCopyUnlessItCasts) {
  const SimCluster sim;
  const Client client = Connect(*sim);
  const Shape shape = {3 * kMiB};
  const Tensor source = Guarded(DeviceClient(client, "cuda:0"), shape, DType::kInt32);
  const Tensor same = Must(client.Empty(shape, DType::kInt32, {"cuda:1"}));
  const Tensor narrow = Must(client.Empty(shape, DType::kInt8, {"cuda:1"}));
  EXPECT_EQ(sim.Tally(0, [&] { Must(client.Copy(source, same)); })["peer_copies"], 1);
  EXPECT_EQ(Download(same), Download(source));
  EXPECT_EQ(sim.Tally(0, [&] { Must(client.Copy(source, narrow)); })["peer_copies"], 3);
}

TEST(CountTest, OneThreadWaitsLaunchesAndReplies) {
  server::ThreadPool threads(1);
  server::Issuer issuer(*Must(cuda::LoadDriver())->gpus[0], threads);
  std::set<std::thread::id> seen;
  const auto note = [&] { seen.insert(std::this_thread::get_id()); };
  std::promise<void> replied;
  issuer.Poll([&] { return note(), true; },
              [&](const absl::Status&) {
                note();
                issuer.Run([&](cuda::Stream&) { return note(), absl::OkStatus(); },
                           [&](const absl::Status&) { note(), replied.set_value(); });
              });
  replied.get_future().wait();
  issuer.Stop();
  EXPECT_EQ(seen.size(), 1);
}

}  // namespace
}  // namespace ferry
