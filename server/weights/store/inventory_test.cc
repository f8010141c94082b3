#include "server/weights/store/inventory.h"

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace ferry::server {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

const ModelName kModel = {"", "m"};

class InventoryTest : public testing::Test {
 protected:
  InventoryTest() { Join(/*session_id=*/1); }

  void Join(uint64_t session_id) {
    inventory_.Rejoin();
    EXPECT_TRUE(inventory_.NextRequest({})->has_hello());
    v1::WeightsResponse answer;
    answer.set_session_id(session_id);
    inventory_.OnAnswer(answer);
  }
  void Publish(uint64_t shard_id) {
    v1::ShardOffer offer;
    offer.set_shard_id(shard_id);
    inventory_.Add(kModel, offer, {});
    inventory_.Ready(IdOf(offer));
  }
  // Of a version with the same id as its one shard.
  static v1::CatalogUpdate CommitOf(uint64_t id, uint64_t session_id, uint64_t sequence) {
    v1::CatalogUpdate update;
    kModel.WriteTo(update).set_session_id(session_id);
    update.set_sequence(sequence);
    update.mutable_committed()->mutable_info()->set_id(id);
    update.mutable_committed()->mutable_info()->set_serial(id);
    update.mutable_committed()->add_shards()->set_id(id);
    return update;
  }
  static std::vector<uint64_t> Ended(const Inventory::Actions& actions) {
    std::vector<uint64_t> ids;
    for (const auto& [id, outcome] : actions.outcomes) ids.push_back(Raw(id));
    return ids;
  }

  Inventory inventory_{{}, /*has_state_dir=*/true};
};

TEST_F(InventoryTest, AShardThatTheCoordinatorMayHaveCommittedIsNotGivenUp) {
  for (const uint64_t id : {1, 2, 3, 4}) Publish(id);
  EXPECT_EQ(inventory_.NextRequest({})->offer().shard_id(), 1);
  inventory_.OnAnswer(absl::UnavailableError("no answer"));
  EXPECT_THAT(Ended(inventory_.TrimBacklog(kModel, 0, 2)), ElementsAre(2, 3));
  EXPECT_THAT(Ended(*inventory_.Hear(CommitOf(1, 1, 1))), ElementsAre(1));
}

TEST_F(InventoryTest, ARollCallWhoseOutcomeWasLostBindsThePublisherUntilItsNextCommit) {
  const auto next_binding = [&] {
    std::optional<v1::CatalogRequest> request;
    while (!(request = inventory_.NextRequest({}))->has_offer())
      inventory_.OnAnswer(v1::WeightsResponse());
    inventory_.OnAnswer(v1::WeightsResponse());
    return request->offer().bound_to_process_set();
  };
  Publish(1);
  EXPECT_EQ(next_binding(), 0);
  ASSERT_TRUE(inventory_.AnswerRollCall(ShardId{1}, {}, /*process_set=*/7).ok());
  Join(/*session_id=*/2);
  EXPECT_EQ(next_binding(), 7);
  ASSERT_TRUE(inventory_.Hear(CommitOf(1, 2, 1)).ok());
  Publish(2);
  EXPECT_EQ(next_binding(), 0);
}

TEST_F(InventoryTest, UpdatesThatAreLateOrOfAnEarlierSessionAreNotApplied) {
  Publish(1);
  Publish(2);
  Join(2);
  EXPECT_TRUE(absl::IsUnavailable(inventory_.Hear(CommitOf(1, 1, 9)).status()));
  EXPECT_THAT(Ended(*inventory_.Hear(CommitOf(2, 2, 5))), ElementsAre(2));
  EXPECT_THAT(Ended(*inventory_.Hear(CommitOf(1, 2, 4))), IsEmpty());
}

TEST_F(InventoryTest, ACommitThatIsHeardOfOnlyAsItIsRetiredLeavesNothingBehind) {
  Publish(1);
  v1::CatalogUpdate update = CommitOf(1, 1, 1);
  update.add_discarded_version_ids(1);
  const Inventory::Actions actions = *inventory_.Hear(update);
  EXPECT_THAT(Ended(actions), ElementsAre(1));
  EXPECT_EQ(actions.releases.size(), 1);
  EXPECT_THAT(inventory_.VersionIdsOf(kModel), IsEmpty());
}

TEST_F(InventoryTest, ADrainSavesTheNewestFirstAndThenEachCommitAsItComes) {
  for (const uint64_t id : {1, 2, 3}) Publish(id);
  for (const uint64_t id : {1, 2})
    EXPECT_THAT(inventory_.Hear(CommitOf(id, 1, id))->saves, IsEmpty());
  const Inventory::Actions drained = inventory_.Drain();
  ASSERT_EQ(drained.saves.size(), 2);
  EXPECT_THAT(drained.saves[0].ShardIds(), ElementsAre(ShardId{2}));
  EXPECT_EQ(inventory_.Hear(CommitOf(3, 1, 3))->saves.size(), 1);
}

v1::ClientReader ReaderAt(uint64_t serial, const std::string& name = "r") {
  v1::ClientReader state;
  state.set_client_id(1);
  kModel.WriteTo(*state.mutable_reader()).set_name(name);
  state.mutable_reader()->set_serial(serial);
  return state;
}

TEST_F(InventoryTest, ReadersThatChangeWhileTheCoordinatorIsSilentComeInOneHello) {
  ASSERT_TRUE(inventory_.SetReader(ReaderAt(1)).ok());
  EXPECT_EQ(inventory_.NextRequest({})->reader().reader().serial(), 1);
  inventory_.OnAnswer(absl::UnavailableError("no answer"));
  for (uint64_t serial = 2; serial < 100; ++serial)
    ASSERT_TRUE(inventory_.SetReader(ReaderAt(serial)).ok());
  EXPECT_EQ(inventory_.NextRequest({})->hello().readers(0).reader().serial(), 99);
  v1::WeightsResponse answer;
  answer.set_session_id(1);
  inventory_.OnAnswer(answer);
  EXPECT_EQ(inventory_.NextRequest({})->reader().reader().serial(), 99) << "the retry is not stale";
  inventory_.OnAnswer(answer);
  EXPECT_FALSE(inventory_.has_news());
}

TEST_F(InventoryTest, AClientThatNamesEachFetchAnewKeepsOnlyItsLatestReaders) {
  for (uint64_t serial = 1; serial <= 1500; ++serial) {
    ASSERT_TRUE(inventory_.SetReader(ReaderAt(serial, std::to_string(serial))).ok());
  }
  const std::vector<v1::ClientReader> all = inventory_.readers().All();
  EXPECT_EQ(all.size(), LocalReaders::kMostOfAClient);
  for (const v1::ClientReader& state : all) EXPECT_GT(state.reader().serial(), 1500 - all.size());
  inventory_.OnReaderEnded(ClientId{1});
  EXPECT_THAT(inventory_.readers().All(), IsEmpty());
}

}  // namespace
}  // namespace ferry::server
