// Collectives on GPUs that are slow, fail, or lose a peer.
#include <csignal>

#include "tests/gpu_sim/sim_cluster.h"

namespace ferry {
namespace {

using absl::StatusCode;
using Row = std::vector<int32_t>;
using testing::Each;

const CollectiveOptions kAsync = {.sync_op = false};

// Ranks 0 and 1 are on node 0, and rank 2 on node 1.
class CollectiveFaultTest : public testing::TestWithParam<std::string> {
 protected:
  // Sums of tensors that no stream can see, so that a wait lasts until the end.
  std::vector<Task> StartSums(const CollectiveOptions& options = kAsync) {
    return job_.OnEach([&](int rank) {
      const Tensor own = Upload(job_.ranks[rank].client, Row{1}, DType::kInt32);
      return Must(job_.groups[rank].AllReduce(own, Reduction::kSum, options));
    });
  }

  // Sums of the ranks' own arrays, which return while node 1's GPU has yet to start.
  std::vector<Array> SumWhileHeld(const CollectiveOptions& options = {}) {
    job_.ExpectUsable(job_.groups);
    sim_.Tell(1, "ccl-hold");
    return job_.OnEach([&](int rank) {
      const Array own = job_.ranks[rank].Own(Row{rank + 1}, DType::kInt32);
      const Task task = Must(job_.groups[rank].AllReduce(own, Reduction::kSum, options));
      if (!options.sync_op) {
        EXPECT_TRUE(Eventually([&] { return job_.ranks[rank].stream.IsIdle(); }));
        Must(task.Wait());
      }
      EXPECT_FALSE(task.done());
      return own;
    });
  }

  // Which shows that the old communicators have let go of the GPUs.
  void ExpectNodeZeroUsable() {
    const GpuJob next(*sim_, PlaceRanks({0, 0}, GetParam()).value(), GetParam());
    next.ExpectUsable(next.groups);
  }

  SimCluster sim_{{"--peer_timeout=2s"}};
  GpuJob job_{*sim_, PlaceRanks({0, 0, 1}, GetParam()).value(), GetParam()};
};
INSTANTIATE_TEST_SUITE_P(, CollectiveFaultTest, testing::Values("nccl", "flagcx"),
                         [](const auto& info) { return info.param; });

TEST_P(CollectiveFaultTest, AWaitHoldsTheStreamAndNotTheHost) {
  for (const CollectiveOptions& options : {{}, {.use_calc_stream = true}, kAsync}) {
    const Array copy = job_.ranks[0].Own(Row{0}, DType::kInt32);
    const std::vector<Array> sums = SumWhileHeld(options);
    const OwnStream& stream = job_.ranks[0].stream;
    stream.Copy(copy.data, sums[0].data, 4);
    auto reading = std::async(std::launch::async, [&] { return stream.Read(copy); });
    EXPECT_EQ(reading.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
    sim_.Lift(1, "ccl-hold");
    EXPECT_EQ(reading.get(), BytesOf(Row{6}));
    for (int rank = 1; rank < 3; ++rank)
      EXPECT_EQ(job_.ranks[rank].Read(sums[rank]), BytesOf(Row{6}));
  }
}

TEST_P(CollectiveFaultTest, TheHostWaitsWhereEventsCannotBeShared) {
  sim_.Tell(1, "private-events");
  for (const CollectiveOptions& options : {{}, {.use_calc_stream = true}, kAsync}) {
    auto& stream = job_.ranks[2].stream;
    const std::vector<Array> sums =
        job_.OnEach([&](int rank) { return job_.ranks[rank].Own(Row{1}, DType::kInt32); });
    stream.Hold();
    stream.Fill(sums[2].data, std::byte{0}, 4);
    auto summing = std::async(std::launch::async, [&] {
      return job_.OnEach([&](int rank) {
        Must(Must(job_.groups[rank].AllReduce(sums[rank], Reduction::kSum, options)).Wait());
        return job_.ranks[rank].Read(sums[rank]);
      });
    });
    EXPECT_EQ(summing.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
    stream.Release();
    EXPECT_THAT(summing.get(), testing::Each(BytesOf(Row{2})));
  }
  EXPECT_TRUE(sim_.Meets(1, "private-events"));
}

TEST_P(CollectiveFaultTest, ADeadDaemonAbortsTheOthers) {
  job_.ExpectUsable(job_.groups);
  sim_.Tell(1, "ccl-hold");
  const std::vector<Task> sums = StartSums();
  ASSERT_TRUE(sim_.Meets(1, "ccl-hold"));
  kill(sim_.pid(1), SIGKILL);
  for (const int rank : {0, 1}) EXPECT_THAT(sums[rank].Wait(), IsPeerLost({2}, "node1"));
  ExpectNodeZeroUsable();
}

TEST_P(CollectiveFaultTest, AFailureAfterTheWaitComesWithTheNextCallAndFreesTheStream) {
  const std::vector<Array> sums = SumWhileHeld();
  kill(sim_.pid(1), SIGKILL);
  for (const GpuRank& rank : job_.ranks)
    EXPECT_TRUE(Eventually([&] { return rank.stream.IsIdle(); }));
  EXPECT_THAT(job_.groups[0].Barrier(), IsPeerLost({2}, "after its wait had returned", "node1"));
  EXPECT_THAT(job_.groups[0].Barrier().status().message(),
              testing::Not(testing::HasSubstr("its wait")));
  EXPECT_THAT(job_.groups[1].Close(), IsPeerLost({2}, "after its wait had returned"));
  EXPECT_THAT(job_.groups[2].Barrier(),
              Fails(StatusCode::kUnavailable, "after its wait had returned"));
}

TEST_P(CollectiveFaultTest, AHangEndsAtTheDeadline) {
  job_.ExpectUsable(job_.groups);
  sim_.Tell(1, "ccl-hold");
  for (const Task& sum : StartSums({.sync_op = false, .timeout = absl::Seconds(1)})) {
    EXPECT_THAT(sum.Wait(), IsTimeout({}, "all ranks had arrived"));
  }
  sim_.Lift(1, "ccl-hold");
  job_.ExpectUsable(job_.Join(GetParam()));
}

TEST_P(CollectiveFaultTest, AStartThatHangsEndsAtTheDeadline) {
  sim_.Tell(1, "ccl-init-hold");
  for (const Task& sum : StartSums({.sync_op = false, .timeout = absl::Milliseconds(500)})) {
    EXPECT_THAT(sum.Wait(), Fails(StatusCode::kDeadlineExceeded));
  }
  ExpectNodeZeroUsable();
}

TEST_P(CollectiveFaultTest, TheLibrarysErrorReachesEveryRank) {
  for (const auto& [fault, text] :
       {std::pair("ccl-init-error", "system error"), {"ccl-error", "remote error"}}) {
    sim_.Tell(1, fault);
    for (const Task& sum : StartSums()) EXPECT_THAT(sum.Wait(), IsPeerLost({2}, "node1", text));
    sim_.Lift(1, fault);
    job_.groups = job_.Join(GetParam());
    job_.ExpectUsable(job_.groups);
  }
}

TEST_P(CollectiveFaultTest, AGpuThatFailsInACollectiveEndsTheGroup) {
  job_.ExpectUsable(job_.groups);
  sim_.Tell(1, "kernel-fault");
  for (const Task& sum : StartSums()) EXPECT_THAT(sum.Wait(), IsPeerLost({2}, "ILLEGAL_ADDRESS"));
  ExpectNodeZeroUsable();
}

TEST_P(CollectiveFaultTest, ARankMayChangeItsGpu) {
  job_.ExpectUsable(job_.groups);
  EXPECT_THAT(job_.OnEach([&](int rank) {
    const DeviceClient moved(job_.ranks[rank].client,
                             rank == 2 ? "cuda:3" : job_.ranks[rank].client.device());
    const Tensor own = Upload(moved, Row{1}, DType::kInt32);
    Must(job_.groups[rank].AllReduce(own));
    return Values<int32_t>(own);
  }),
              Each(Row{3}));
}

TEST(NcclFaultTest, AnAbortThatHangsFailsTheGpuAndNotTheDaemon) {
  const SimCluster sim({"--peer_timeout=500ms"});
  const GpuJob job(*sim, {Place::FirstOn(0)}, "nccl");
  const DeviceClient& client = job.ranks[0].client;
  job.ExpectUsable(job.groups);
  sim.Tell(0, "ccl-hold");
  sim.Tell(0, "ccl-abort-hold");
  EXPECT_THAT(job.groups[0].AllReduce(Guarded(client, {1}, DType::kInt32), Reduction::kSum,
                                      {.timeout = absl::Milliseconds(300)}),
              Fails(StatusCode::kDeadlineExceeded));
  EXPECT_THAT(client.Zeros({1}, DType::kInt32), Fails(StatusCode::kUnavailable, "did not stop"));
  EXPECT_OK(client.Zeros({1}, DType::kInt32, {"cpu"}));
}

TEST(NcclFaultTest, DaemonsWithDifferentReleasesAreNamed) {
  const SimCluster sim({}, {"GPU_SIM_NCCL_VERSION=22703"});
  const GpuJob job(*sim, PlaceRanks({0, 1}, "nccl").value(), "nccl");
  EXPECT_THAT(job.OnEach([&](int rank) {
    return job.groups[rank].AllReduce(Guarded(job.ranks[rank].client, {1}, DType::kInt32)).status();
  }),
              Each(IsMismatch({1}, "rank 1 has 2.27.3", "install one release")));
}

TEST(NcclFaultTest, AMissingLibraryIsAnErrorOnEveryRankAndNoFallback) {
  const SimCluster sim({}, {"FERRY_NCCL_LIBRARY=/nowhere/libnccl.so.2"});
  const GpuJob job(*sim, PlaceRanks({0, 1}, "nccl").value(), "auto");
  const auto outcomes = job.OnEach([&](int rank) {
    return job.groups[rank].AllReduce(Guarded(job.ranks[rank].client, {1}, DType::kInt32)).status();
  });
  EXPECT_THAT(outcomes[0], IsMismatch({1}, "cannot open NCCL"));
  EXPECT_THAT(outcomes[1], Fails(StatusCode::kUnavailable, "/nowhere", "--nccl_library", "gloo"));
  EXPECT_THAT(job.ranks[1].client.JoinGroup("alone", 0, 1, {"nccl"}),
              Fails(StatusCode::kUnavailable, "cannot open NCCL"));
}

TEST(FlagcxFaultTest, AnOlderAbiIsRefusedByName) {
  const SimCluster sim({"--flagcx_library=libflagcx-0.12.so"});
  EXPECT_THAT(Connect(*sim).JoinGroup("alone", 0, 1, {"flagcx"}),
              Fails(StatusCode::kUnavailable, "FlagCX 0.12 or older", "install FlagCX 0.13"));
}

}  // namespace
}  // namespace ferry
