#include "server/runtime/thread_pool.h"

#include <atomic>
#include <chrono>

#include "gtest/gtest.h"

namespace ferry::server {
namespace {

TEST(ThreadPoolTest, OneJobRunsOnAllThreadsAtOnce) {
  std::mutex mutex;
  std::condition_variable arrived;
  int running = 0, met_the_others = 0;
  ThreadPool pool(3);
  pool.ParallelFor(
      3,
      [&](int64_t) {
        std::unique_lock lock(mutex);
        ++running;
        arrived.notify_all();
        met_the_others +=
            arrived.wait_for(lock, std::chrono::seconds(10), [&] { return running == 3; });
      },
      [] {});
  pool.Stop();
  EXPECT_EQ(met_the_others, 3);
}

TEST(ThreadPoolTest, ASmallJobDoesNotWaitForALargeOne) {
  std::atomic<int> chunks_run = 0;
  int seen_by_small_job = -1, seen_at_end = -1;
  ThreadPool pool(1);
  pool.Run([&] {
    pool.ParallelFor(1000, [&](int64_t) { ++chunks_run; }, [&] { seen_at_end = chunks_run; });
    pool.Run([&] { seen_by_small_job = chunks_run; });
  });
  pool.Stop();
  EXPECT_EQ(seen_by_small_job, 1);
  EXPECT_EQ(seen_at_end, 1000);
}

}  // namespace
}  // namespace ferry::server
