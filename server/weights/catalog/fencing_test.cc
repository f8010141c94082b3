#include "server/weights/catalog/fencing.h"

#include "gtest/gtest.h"

namespace ferry::server {
namespace {

using std::chrono::seconds;

class FencingTest : public testing::Test {
 protected:
  static v1::ShardOffer Named(const std::string& run, int rank, uint64_t publisher) {
    v1::ShardOffer offer;
    offer.set_run(run);
    offer.set_rank(rank);
    offer.set_rank_count(2);
    offer.set_publisher_id(publisher);
    return offer;
  }

  // As torchrun starts them: every attempt has the same name.
  static v1::ShardOffer Launched(int rank, uint64_t publisher, seconds age = seconds(100)) {
    v1::ShardOffer offer = Named("", rank, publisher);
    offer.set_launch("job");
    offer.set_process_id(publisher);
    *offer.mutable_process_age() = *offer.mutable_worker_age() = ToDurationProto(age);
    return offer;
  }

  static v1::ShardOffer Reconnected(v1::ShardOffer offer) {
    offer.set_publisher_id(offer.publisher_id() + 100);
    return offer;
  }

  // The key of the offer's run, or "fenced". Ten seconds pass first.
  std::string Admit(const v1::ShardOffer& offer) {
    now_ += seconds(10);
    return fencing_.Admit(offer, /*holder_id=*/1, ++last_id_, now_).ok() ? fencing_.current()
                                                                         : "fenced";
  }

  Fencing fencing_;
  Instant now_ = Instant() + std::chrono::hours(1);
  uint64_t last_id_ = 0;
};

TEST_F(FencingTest, ANewRunFencesTheOldOneForGood) {
  EXPECT_EQ(Admit(Named("a", 0, 1)), "run:a");
  EXPECT_EQ(Admit(Named("a", 0, 2)), "run:a") << "a new process may replace a rank";
  EXPECT_EQ(Admit(Named("b", 1, 3)), "run:b");
  EXPECT_EQ(Admit(Named("a", 1, 4)), "fenced");
}

TEST_F(FencingTest, ARankThatIsTakenBeginsANewAttemptAndFencesTheStaleOnes) {
  const std::string first = Admit(Launched(0, 1));
  EXPECT_EQ(Admit(Launched(1, 2, seconds(110))), first);
  const std::string second = Admit(Launched(1, 3, seconds(5)));
  EXPECT_NE(second, first);
  EXPECT_EQ(Admit(Launched(0, 1)), "fenced");
  EXPECT_EQ(Admit(Launched(0, 4, seconds(15))), second);
}

TEST_F(FencingTest, AfterADeathOnlyClientsThatWereConnectedJoin) {
  for (const int connected_for : {5, 15}) {
    fencing_ = {};
    const std::string first = Admit(Launched(0, 1));
    fencing_.OnPublisherEnded(1, /*has_died=*/true, now_);
    v1::ShardOffer second = Launched(1, 2, seconds(110));
    *second.mutable_publisher_age() = ToDurationProto(seconds(connected_for));
    EXPECT_EQ(Admit(second) == first, connected_for > 10);
  }
}

TEST_F(FencingTest, ADeadPublishersLateShardDoesNotFenceALiveRun) {
  Admit(Named("new", 0, 2));
  v1::ShardOffer late = Named("old", 0, 1);
  late.mutable_ended_ago();
  EXPECT_EQ(Admit(late), "fenced");
  EXPECT_EQ(Admit(Named("new", 1, 3)), "run:new");
}

TEST_F(FencingTest, AfterACleanExitOnlyProcessesThatWereRunningJoin) {
  const std::string first = Admit(Launched(0, 1));
  fencing_.OnPublisherEnded(1, /*has_died=*/false, now_);
  EXPECT_EQ(Admit(Reconnected(Launched(0, 1))), first);
  EXPECT_NE(Admit(Launched(1, 3, seconds(5))), first);
}

TEST_F(FencingTest, AStaleRankThatHasNeverPublishedJoinsNoRelaunchInEitherOrder) {
  const std::string stale = Admit(Launched(1, 1));
  EXPECT_NE(Admit(Launched(0, 2, seconds(5))), stale);
  fencing_ = {};
  Admit(Launched(0, 2, seconds(5)));
  EXPECT_EQ(Admit(Launched(1, 1)), "fenced");
}

TEST_F(FencingTest, AStaleRankThatConnectsAgainJoinsNoRelaunch) {
  Admit(Launched(0, 1, seconds(1)));
  Admit(Launched(1, 2, seconds(11)));
  Admit(Launched(0, 3, seconds(9)));
  EXPECT_EQ(Admit(Reconnected(Launched(1, 2, seconds(31)))), "fenced");
}

TEST_F(FencingTest, OnlyTorchrunsOwnStartsNeedBeCloseInTime) {
  for (const bool has_agents : {false, true}) {
    fencing_ = {};
    v1::ShardOffer first = Launched(0, 1);
    v1::ShardOffer late = Launched(1, 2, seconds(110));
    *late.mutable_process_age() = ToDurationProto(seconds(1));
    if (!has_agents) first.clear_worker_age();
    if (!has_agents) late.clear_worker_age();
    const std::string key = Admit(first);
    EXPECT_EQ(Admit(late), key);
  }
}

TEST_F(FencingTest, ARestartedCoordinatorKnowsAnAttemptsProcessesFromItsVersion) {
  const std::string key = Admit(Launched(0, 1));
  v1::Manifest manifest;
  manifest.add_runs(key);
  manifest.mutable_info()->set_run("job");
  for (const uint64_t process_id : {1, 2}) manifest.add_shards()->set_process_id(process_id);
  fencing_ = {};
  fencing_.Restore(manifest);
  EXPECT_FALSE(fencing_.has_live_publisher());
  EXPECT_EQ(Admit(Reconnected(Launched(1, 2))), key);
  EXPECT_NE(Admit(Launched(0, 3)), key);
}

TEST_F(FencingTest, ARestartedCoordinatorTellsAStaleRankFromARelaunch) {
  v1::ShardOffer stale = Launched(0, 1);
  stale.set_run_key(Admit(stale));
  fencing_ = {};
  EXPECT_EQ(Admit(stale), stale.run_key());
  EXPECT_NE(Admit(Launched(1, 2)), stale.run_key());
  EXPECT_EQ(Admit(stale), "fenced");
}

TEST_F(FencingTest, AManifestFencesAStaleRunThatGotInFirst) {
  Admit(Named("old", 0, 1));
  Admit(Named("new", 0, 2));
  v1::Manifest manifest;
  for (const std::string& key : fencing_.Recent()) manifest.add_runs(key);
  fencing_ = {};
  EXPECT_EQ(Admit(Named("old", 0, 1)), "run:old");
  fencing_.Restore(manifest);
  EXPECT_EQ(Admit(Named("old", 0, 1)), "fenced");
  EXPECT_EQ(Admit(Named("new", 0, 2)), "run:new");
}

}  // namespace
}  // namespace ferry::server
