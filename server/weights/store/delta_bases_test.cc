#include "server/weights/store/delta_bases.h"

#include <thread>

#include "server/device/cpu/cpu_device.h"
#include "server/weights/store/shard_slots.h"
#include "tests/harness/matchers.h"

namespace ferry::server {
namespace {

// A trainer with keep=1, so two slots, on a node that has room for twelve.
class DeltaBasesTest : public testing::Test {
 protected:
  static constexpr int64_t kSize = 8 * kMiB;

  ~DeltaBasesTest() override {
    loop_->Stop();
    threads_.Stop();
  }

  std::shared_ptr<HeldShard> Publish(uint64_t id) {
    const auto taken = Must(slots_->Take(tensors_, kSize, 1, ShardSlots::Writer::kClient));
    return newest_ = std::make_shared<HeldShard>(HeldShard{
               .storage = taken.storage, .id = ShardId{id}, .name = name_, .slots = slots_});
  }
  int64_t SlotCount() {
    memory_.host_budget().Reclaim();
    return memory_.host_budget().reserved() / kSize;
  }

  const ModelName name_ = {"", "m"};
  const std::unique_ptr<EventLoop> loop_ = Must(EventLoop::Start());
  ThreadPool threads_{1};
  MemoryManager memory_{*loop_, threads_, NewCpuDevice(threads_), 12 * kSize};
  TensorTable tensors_{memory_};
  const std::shared_ptr<ShardSlots> slots_ = std::make_shared<ShardSlots>(memory_);
  std::shared_ptr<HeldShard> newest_;
  DeltaBases bases_;
};

TEST_F(DeltaBasesTest, ARetiredShardsArenaTakesTheNextButOne) {
  const uint64_t arena_id = Publish(1)->storage->arena_id;
  EXPECT_EQ(SlotCount(), 2);
  EXPECT_NE(Publish(2)->storage->arena_id, arena_id);
  EXPECT_EQ(Publish(3)->storage->arena_id, arena_id);
  EXPECT_EQ(SlotCount(), 2);
}

TEST_F(DeltaBasesTest, TheRoomOfASlotStaysReservedWhenTheModelGrows) {
  Publish(1);
  const auto larger = Must(slots_->Take(tensors_, 2 * kSize, 1, ShardSlots::Writer::kClient));
  newest_ = nullptr;
  EXPECT_EQ(SlotCount(), 4);
}

TEST_F(DeltaBasesTest, ASlotHasTheSizeAskedForWhileOtherThreadsAskForOthersOrFail) {
  std::vector<std::jthread> threads;
  for (const int64_t size : {5 * kMiB, 20 * kMiB, 200 * kMiB}) {
    threads.emplace_back([this, size] {
      for (int turn = 0; turn < 2000; ++turn) {
        const auto taken = slots_->Take(tensors_, size, 1, ShardSlots::Writer::kClient);
        ASSERT_EQ(taken.ok() ? taken->storage->size : size, size);
      }
    });
  }
}

TEST_F(DeltaBasesTest, ABaseTakesASlotUntilItsLastReaderHasMovedOn) {
  Publish(1);
  bases_.Keep({MemberId{7}, 1}, name_, {newest_});
  bases_.Keep({MemberId{8}, 1}, name_, {newest_});
  for (const int id : {2, 3, 4}) Publish(id);
  EXPECT_EQ(SlotCount(), 3);
  bases_.Keep({MemberId{7}, 1}, name_, {newest_});
  EXPECT_NE(bases_.Find(ShardId{1}), nullptr);
  bases_.ForgetMember(MemberId{8});
  EXPECT_EQ(bases_.Find(ShardId{1}), nullptr);
  EXPECT_EQ(SlotCount(), 3);
}

TEST_F(DeltaBasesTest, EvictionFreesWhatItPromised) {
  for (const uint64_t id : {1, 2, 3}) bases_.Keep({MemberId{id}, 1}, name_, {Publish(id)});
  EXPECT_EQ(SlotCount(), 5);
  EXPECT_EQ(bases_.EvictableBytes(), 3 * kSize);
  EXPECT_TRUE(bases_.EvictOne());
  EXPECT_EQ(bases_.Find(ShardId{1}), nullptr);
  EXPECT_TRUE(bases_.EvictOne() && bases_.EvictOne() && !bases_.EvictOne());
  EXPECT_EQ(SlotCount(), 2);
}

TEST_F(DeltaBasesTest, NoneIsKeptWithoutFreeRoom) {
  Publish(1);
  const Budget::Charge rest = Must(memory_.host_budget().Reserve(10 * kSize));
  bases_.Keep({MemberId{7}, 1}, name_, {newest_});
  EXPECT_EQ(bases_.Find(ShardId{1}), nullptr);
}

TEST_F(DeltaBasesTest, ARankHasOnlySoMany) {
  for (uint64_t id = 1; id <= 20; ++id) bases_.Keep({MemberId{id}, 1}, name_, {Publish(id)});
  EXPECT_EQ(SlotCount(), 2 + DeltaBases::kMostOfARank);
  EXPECT_NE(bases_.Find(ShardId{20}), nullptr);
}

}  // namespace
}  // namespace ferry::server
