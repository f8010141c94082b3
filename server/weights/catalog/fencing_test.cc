#include "server/weights/catalog/fencing.h"

#include "gtest/gtest.h"

namespace ferry::server {
namespace {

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
  static v1::ShardOffer Launched(int rank, uint64_t process) {
    v1::ShardOffer offer = Named("", rank, process);
    offer.set_launch("job");
    offer.set_process_id(process);
    return offer;
  }

  static v1::ShardOffer Reconnected(v1::ShardOffer offer) {
    offer.set_publisher_id(offer.publisher_id() + 100);
    return offer;
  }

  // The key of the offer's run, or "fenced".
  std::string Admit(const v1::ShardOffer& offer) {
    return fencing_.Admit(offer, MemberId{1}).ok() ? fencing_.KeyOf(offer) : "fenced";
  }

  // Returns the attempt's first version.
  v1::Manifest Agree(const std::vector<uint64_t>& processes) {
    v1::Manifest manifest;
    manifest.mutable_info()->set_run("job");
    manifest.mutable_info()->set_id(++last_id_);
    manifest.add_holders()->set_id(1);
    std::vector<ClientId> publishers;
    for (const uint64_t process : processes) {
      v1::ShardOffer offer = Launched(manifest.shards_size(), process);
      offer.set_rank_count(static_cast<int>(processes.size()));
      EXPECT_EQ(Admit(offer), "launch:job");
      manifest.add_shards()->set_process_id(process);
      publishers.push_back(PublisherOf(offer));
    }
    fencing_.BeginAttempt(manifest, publishers);
    for (const std::string& key : fencing_.Recent()) manifest.add_runs(key);
    return manifest;
  }

  Fencing fencing_;
  uint64_t last_id_ = 0;
};

TEST_F(FencingTest, ANewRunFencesTheOldOneForGood) {
  EXPECT_EQ(Admit(Named("a", 0, 1)), "run:a");
  EXPECT_EQ(Admit(Named("a", 0, 2)), "run:a") << "a new process may replace a rank";
  EXPECT_EQ(Admit(Named("b", 1, 3)), "run:b");
  EXPECT_EQ(Admit(Named("a", 1, 4)), "fenced");
}

TEST_F(FencingTest, ADeadPublishersLateShardDoesNotFenceALiveRun) {
  Admit(Named("new", 0, 2));
  v1::ShardOffer late = Named("old", 0, 1);
  late.mutable_ended_ago();
  EXPECT_EQ(Admit(late), "fenced");
  EXPECT_EQ(Admit(Named("new", 1, 3)), "run:new");
}

TEST_F(FencingTest, ANewProcessNeitherJoinsNorFencesAnAttempt) {
  const std::string key(RunKeyOf(Agree({1, 2})));
  EXPECT_NE(Admit(Launched(1, 3)), key);
  EXPECT_TRUE(fencing_.MustAgree(Launched(1, 3)));
  EXPECT_EQ(Admit(Launched(0, 1)), key);
  EXPECT_EQ(Admit(Reconnected(Launched(1, 2))), key);
}

TEST_F(FencingTest, ANewProcessAndADeathEndAnAttemptInEitherOrder) {
  for (const bool death_is_first : {false, true}) {
    fencing_ = {};
    const std::string key(RunKeyOf(Agree({1, 2})));
    const auto die = [&] { fencing_.OnPublisherEnded(ClientId{2}, /*has_died=*/true); };
    death_is_first ? die() : void(Admit(Launched(1, 3)));
    EXPECT_EQ(Admit(Launched(0, 1)), key);
    death_is_first ? void(Admit(Launched(1, 3))) : die();
    EXPECT_EQ(Admit(Launched(0, 1)), "fenced");
  }
}

TEST_F(FencingTest, ANewAttemptFencesTheOldOnesProcessesThoughTheyConnectAgain) {
  Agree({1, 2});
  const std::string key(RunKeyOf(Agree({3, 4})));
  EXPECT_EQ(Admit(Launched(0, 1)), "fenced");
  EXPECT_EQ(Admit(Reconnected(Launched(1, 2))), "fenced");
  EXPECT_EQ(Admit(Launched(0, 3)), key);
}

TEST_F(FencingTest, AnotherRunFencesALaunchWithAllItsAttempts) {
  Agree({1, 2});
  Admit(Named("other", 0, 3));
  EXPECT_EQ(Admit(Launched(0, 1)), "fenced");
  EXPECT_EQ(Admit(Launched(0, 4)), "fenced");
}

TEST_F(FencingTest, ProcessesAgreeAgainOnlyForMoreRanks) {
  Agree({1, 2});
  const std::string key(RunKeyOf(Agree({1, 2, 3})));
  v1::ShardOffer alone = Launched(0, 1);
  alone.set_rank_count(1);
  EXPECT_EQ(Admit(alone), key);
  EXPECT_EQ(Admit(Launched(1, 2)), key);
}

TEST_F(FencingTest, ARestartedCoordinatorKnowsAnAttemptsProcessesFromItsVersion) {
  const v1::Manifest manifest = Agree({1, 2});
  fencing_ = {};
  Admit(Launched(0, 3));
  fencing_.Restore(manifest);
  fencing_.RestoreAttempt(manifest);
  EXPECT_EQ(Admit(Reconnected(Launched(1, 2))), RunKeyOf(manifest));
  EXPECT_EQ(Admit(Launched(0, 3)), "launch:job");
}

TEST_F(FencingTest, ProcessesAgreeAgainWhenNoVersionIsLeftToNameThem) {
  Agree({1, 2});
  fencing_ = {};
  const std::string key(RunKeyOf(Agree({1, 2})));
  EXPECT_EQ(Admit(Reconnected(Launched(0, 1))), key);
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
