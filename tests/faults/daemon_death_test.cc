#include <csignal>
#include <future>

#include "absl/time/clock.h"
#include "core/limits.h"
#include "tests/harness/program.h"
#include "tests/harness/tensors.h"
#include "tests/harness/trainer.h"

namespace ferry {
namespace {

using absl::StatusCode;

// Two ranks, on nodes 0 and 1.
class MidPayloadTest : public testing::Test {
 protected:
  static constexpr int64_t kSize = 256 * kMiB;

  // Sends `signal` to node 1's daemon once rank 1's first bytes have landed.
  Task GatherAndSignal(const std::string& peer_timeout, absl::Duration op_timeout, int signal) {
    cluster_ = StartCluster(2, {"--peer_timeout=" + peer_timeout});
    const Client client = Connect(*cluster_), peer = Connect(*cluster_, 1);
    auto joining = std::async(std::launch::async, [&] { return peer.JoinGroup("g", 1, 2); });
    const Group group = Must(client.JoinGroup("g", 0, 2)), peer_group = Must(joining.get());

    const Tensor output = Must(client.Zeros({2, kSize}, DType::kUInt8));
    const Tensor input = Must(client.Zeros({kSize}, DType::kUInt8));
    landing_ = Must(Must(output.View(kSize, {kSize})).Map());
    peer_task_ =
        Must(peer_group.AllGather(Must(peer.Empty({2, kSize}, DType::kUInt8)),
                                  Guarded(peer, {kSize}, DType::kUInt8), {.sync_op = false}));
    Task task = Must(group.AllGather(output, input, {.sync_op = false, .timeout = op_timeout}));
    const volatile std::byte* first = landing_->data();
    for (const absl::Time deadline = Deadline(); *first != kGuard && absl::Now() < deadline;) {
    }
    kill(cluster_->pids()[1], signal);
    return task;
  }

  void ExpectNoLateByte() {
    const absl::Span<std::byte> landing = landing_->As<std::byte>();
    EXPECT_EQ(landing.front(), kGuard);
    std::ranges::fill(landing, std::byte{0});
    kill(cluster_->pids()[1], SIGCONT);
    EXPECT_FALSE(peer_task_.Wait().ok());
    EXPECT_EQ(std::ranges::count(landing, kGuard), 0);
  }

  std::unique_ptr<LocalCluster> cluster_;
  std::optional<Mapping> landing_;
  Task peer_task_;
};

TEST_F(MidPayloadTest, AKilledDaemonIsLostWithoutWaitingForATimeout) {
  EXPECT_THAT(GatherAndSignal("1h", absl::Hours(1), SIGKILL).Wait(absl::Seconds(60)),
              IsPeerLost({1}, "node 'node1'"));
  EXPECT_THAT(peer_task_.Wait(), Fails(StatusCode::kUnavailable, "lost the connection"));
}

TEST_F(MidPayloadTest, AFrozenDaemonIsLostAfterThePeerTimeout) {
  EXPECT_THAT(GatherAndSignal("3s", absl::Hours(1), SIGSTOP).Wait(absl::Seconds(60)),
              IsPeerLost({1}, "within 3s"));
  ExpectNoLateByte();
}

TEST_F(MidPayloadTest, AnOpsDeadlineNamesAFrozenDaemonsRanks) {
  EXPECT_THAT(GatherAndSignal("1h", absl::Seconds(3), SIGSTOP).Wait(absl::Seconds(60)),
              IsTimeout({1}));
  ExpectNoLateByte();
}

void ExpectGathers(std::vector<Trainer>& trainers) {
  for (Trainer& trainer : trainers) trainer.AllGather({{100'000}});
  for (Trainer& trainer : trainers) EXPECT_OK(trainer.Result());
}

TEST(DaemonDeathTest, NamesItsRanksOnEveryNodeAndSparesOtherGroups) {
  const auto cluster = StartCluster(3);
  std::vector<Trainer> doomed = StartGroup(*cluster, {2, 0, 1, 2}),
                       spared = StartGroup(*cluster, {0, 1});
  doomed[1].Barrier();
  kill(cluster->pids()[2], SIGKILL);
  EXPECT_THAT(doomed[1].Result(), IsPeerLost({0, 3}, "ranks 0, 3", "node 'node2'"));
  doomed[2].Barrier();
  EXPECT_THAT(doomed[2].Result(), IsPeerLost({0, 3}));
  doomed[0].Barrier();
  EXPECT_THAT(doomed[0].Result(), Fails(StatusCode::kUnavailable));

  ExpectGathers(spared);
  EXPECT_TRUE(
      StatusBecomes(Connect(*cluster), [](auto& status) { return status.members_size() == 2; }));
}

TEST(DaemonDeathTest, RunningGroupsDoNotNeedTheCoordinator) {
  const auto cluster = StartCluster(3);
  std::vector<Trainer> trainers = StartGroup(*cluster, {1, 2});
  kill(cluster->pids()[0], SIGKILL);
  const Client client = Connect(*cluster, 1);
  EXPECT_TRUE(
      StatusBecomes(client, [](auto& status) { return !status.coordinator_error().empty(); }));
  ExpectGathers(trainers);
  EXPECT_THAT(client.JoinGroup("new", 0, 1, {.timeout = absl::Milliseconds(100)}),
              Fails(StatusCode::kUnavailable, "the coordinator at " + cluster->tcp_addresses()[0]));

  trainers[0].process().Signal(SIGKILL);
  trainers[1].Barrier();
  EXPECT_THAT(trainers[1].Result(), IsPeerLost({0}));
}

TEST(DaemonDeathTest, AGroupThatClosedWhileTheCoordinatorWasFrozenFreesItsName) {
  const auto cluster = StartCluster(1, {"--peer_timeout=1h"});
  const ScratchFolder folder;
  const RunningDaemon member = StartDaemon(
      {"--socket", folder.Path("s"), "--listen=127.0.0.1:0", "--peer_timeout=1s", "--join",
       cluster->tcp_addresses()[0], "--token_file", folder.Write("token", cluster->token())});
  const Client client = Must(Client::Connect({.address = "unix:" + folder.Path("s")}));
  const Group group = Must(client.JoinGroup("g", 0, 1));
  kill(cluster->pids()[0], SIGSTOP);
  ASSERT_TRUE(
      StatusBecomes(client, [](auto& status) { return !status.coordinator_error().empty(); }));
  Must(group.Close());
  // Long enough for the first word of it to be given up on.
  EXPECT_THAT(client.JoinGroup("other", 0, 1, {.timeout = absl::Seconds(1)}),
              Fails(StatusCode::kUnavailable));
  kill(cluster->pids()[0], SIGCONT);
  EXPECT_OK(client.JoinGroup("g", 0, 1));
}

TEST(DaemonDeathTest, SigtermAnswersEveryWaitingCallAndExitsCleanly) {
  const auto cluster = StartCluster(1);
  const ScratchFolder folder;
  const RunningDaemon daemon = StartDaemon(
      {"--socket", folder.Path("s"), "--listen=127.0.0.1:0", "--grace_period=100ms", "--join",
       cluster->tcp_addresses()[0], "--token_file", folder.Write("token", cluster->token())});
  const ConnectOptions there = {.address = "unix:" + folder.Path("s")};
  Trainer waiting(there), joining(there), elsewhere(OptionsFor(*cluster, 0, Access::kLocal));
  joining.HoldMemory(1);
  Must(joining.Result());
  joining.Join("never", 0, 2);
  waiting.Join("g", 0, 2);
  elsewhere.Join("g", 1, 2);
  Must(waiting.Result());
  Must(elsewhere.Result());
  waiting.Barrier();
  const Client observer = Must(Client::Connect(there));
  ASSERT_TRUE(StatusBecomes(observer, [](auto& status) { return status.open_task_count() == 1; }));

  daemon.process->Signal(SIGTERM);
  EXPECT_EQ(Must(daemon.process->Wait(Deadline())), 0);
  EXPECT_THAT(waiting.Result().message(), testing::HasSubstr("its daemon shut down"));
  EXPECT_THAT(joining.Result(), Fails(StatusCode::kUnavailable));
  elsewhere.Barrier();
  EXPECT_THAT(elsewhere.Result(), IsPeerLost({0}));
}

}  // namespace
}  // namespace ferry
