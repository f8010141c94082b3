#include "server/memory/pool.h"

#include <sys/mman.h>

#include <algorithm>
#include <random>

#include "core/limits.h"
#include "server/device/cpu/cpu_device.h"
#include "tests/harness/matchers.h"

namespace ferry::server {
namespace {

class PoolTest : public testing::Test {
 protected:
  ThreadPool threads_{1};
  std::unique_ptr<Device> device_ = NewCpuDevice(threads_);
  Budget budget_{256 * kMiB, "the test", "free some", [this] { pool_->Trim(); }};
  std::shared_ptr<Pool> pool_ = std::make_shared<Pool>(*device_, budget_);
};

TEST_F(PoolTest, RandomBlocksNeverOverlapAndAllComeBack) {
  std::mt19937 random(4);
  std::map<std::byte*, std::shared_ptr<Storage>> live;
  for (int step = 0; step < 5000; ++step) {
    if (live.size() > random() % 64) live.erase(std::next(live.begin(), random() % live.size()));
    const auto storage = Must(pool_->Allocate(1 + random() % (1 << random() % 24)));
    ASSERT_EQ(reinterpret_cast<uintptr_t>(storage->data) % 256, 0);
    ASSERT_LE(storage->data + storage->size, storage->arena->base() + storage->arena_size);
    if (storage->fresh) {
      ASSERT_EQ(storage->data[0] | storage->data[storage->size - 1], std::byte{0});
    }
    storage->data[0] = storage->data[storage->size - 1] = std::byte{1};

    const auto [entry, is_new] = live.emplace(storage->data, storage);
    ASSERT_TRUE(is_new);
    if (const auto next = std::next(entry); next != live.end()) {
      ASSERT_LE(storage->data + storage->size, next->first);
    }
    if (entry != live.begin()) {
      ASSERT_LE(std::prev(entry)->first + std::prev(entry)->second->size, storage->data);
    }
  }
  live.clear();
  EXPECT_EQ(pool_->used_bytes(), 0);
  pool_->Trim();
  EXPECT_EQ(budget_.reserved(), 0);
}

TEST_F(PoolTest, ReusesAnArenaAndGivesItUpUnderPressure) {
  const uint64_t first = Must(pool_->Allocate(200 * kMiB))->arena_id;
  Must(pool_->Export(first, HolderId{1}));
  EXPECT_EQ(Must(pool_->Allocate(190 * kMiB))->arena_id, first);

  const auto smaller = Must(pool_->Allocate(100 * kMiB));
  EXPECT_EQ(budget_.reserved(), 100 * kMiB);
  EXPECT_THAT(pool_->TakeDroppedArenas(), testing::ElementsAre(first));
  EXPECT_THAT(pool_->Allocate(200 * kMiB),
              Fails(absl::StatusCode::kResourceExhausted, "200 MiB", "100 MiB of 256 MiB"));
}

TEST_F(PoolTest, KnowsWhenTheLastMappingHasGoneAndCannotBeShrunk) {
  const auto storage = Must(pool_->Allocate(4096));
  void* mapping = nullptr;
  {
    const UniqueFd fd = Must(pool_->Export(storage->arena_id, HolderId{1}));
    EXPECT_NE(ftruncate(fd.get(), 0), 0);
    mapping = mmap(nullptr, 4096, PROT_READ, MAP_SHARED, fd.get(), 0);
  }
  EXPECT_TRUE(storage->arena->IsHeldBy(HolderId{1}));
  EXPECT_FALSE(storage->arena->IsHeldBy(HolderId{2}));
  munmap(mapping, 4096);
  EXPECT_FALSE(storage->arena->IsHeldBy(HolderId{1}));
}

}  // namespace
}  // namespace ferry::server
