#include <csignal>

#include "core/limits.h"
#include "tests/harness/matchers.h"
#include "tests/harness/trainer.h"

namespace ferry {
namespace {

using TrainerDeathTest = testing::TestWithParam<Access>;
INSTANTIATE_TEST_SUITE_P(, TrainerDeathTest, testing::Values(Access::kLocal, Access::kRemote));

bool IsEmpty(const v1::NodeStatus& status) {
  return status.client_count() == 1 && status.memory(0).reserved_bytes() == 0 &&
         status.groups().empty();
}

TEST_P(TrainerDeathTest, FailsItsPeersAndFreesItsTensorsAndItsSeat) {
  const auto cluster = StartCluster(2);
  std::vector<Trainer> trainers = StartGroup(*cluster, {0, 1, 1}, GetParam());
  trainers[2].HoldMemory(32 * kMiB);
  Must(trainers[2].Result());
  trainers[0].AllGather({{1000}});
  ASSERT_TRUE(StatusBecomes(Connect(*cluster, 0),
                            [](auto& status) { return status.open_task_count() == 1; }));

  trainers[2].process().Signal(SIGKILL);
  EXPECT_THAT(trainers[0].Result(), IsPeerLost({2}, "rank 2 has left"));
  trainers[1].Barrier();
  EXPECT_THAT(trainers[1].Result(), IsPeerLost({2}));
  EXPECT_TRUE(StatusBecomes(Connect(*cluster, 1),
                            [](auto& status) { return status.memory(0).reserved_bytes() == 0; }));

  trainers[2] = Trainer(OptionsFor(*cluster, 0, GetParam()));
  for (int rank = 0; rank < 3; ++rank) {
    trainers[rank].Join("again", rank, 3);
    trainers[rank].AllGather({{1000}});
  }
  for (Trainer& trainer : trainers) {
    EXPECT_OK(trainer.Result());
    EXPECT_OK(trainer.Result());
  }
  trainers.clear();
  for (const int node : {0, 1}) EXPECT_TRUE(StatusBecomes(Connect(*cluster, node), IsEmpty));
}

TEST_P(TrainerDeathTest, WhileItWaitsInACollectiveFailsTheOthers) {
  const auto cluster = StartCluster(2);
  std::vector<Trainer> trainers = StartGroup(*cluster, {0, 1}, GetParam());
  const Client observer = Connect(*cluster, 1);
  trainers[1].Barrier();
  ASSERT_TRUE(StatusBecomes(observer, [](auto& status) { return status.open_task_count() == 1; }));
  trainers[1].process().Signal(SIGKILL);
  for (const int node : {0, 1}) {
    EXPECT_TRUE(StatusBecomes(Connect(*cluster, node),
                              [](auto& status) { return status.groups().empty(); }));
  }
  trainers[0].Barrier();
  EXPECT_THAT(trainers[0].Result(), IsPeerLost({1}));
}

TEST(ForkTest, TheChildIsRefusedAndDoesNotHideItsParentsDeath) {
  const auto cluster = StartCluster(1);
  std::vector<Trainer> trainers = StartGroup(*cluster, {0, 0});
  trainers[1].Fork();
  EXPECT_THAT(trainers[1].Result(), IsInvalid("after a fork"));
  for (Trainer& trainer : trainers) trainer.Barrier();
  for (Trainer& trainer : trainers) EXPECT_OK(trainer.Result());

  trainers[1].process().Signal(SIGKILL);
  trainers[0].Barrier();
  EXPECT_THAT(trainers[0].Result(), IsPeerLost({1}, "its process died"));
}

}  // namespace
}  // namespace ferry
