#include "server/runtime/work_queue.h"

#include <future>
#include <vector>

#include "gtest/gtest.h"

namespace ferry::server {
namespace {

TEST(WorkQueueTest, WorkWithOneKeyRunsInOrderAndOtherWorkPassesIt) {
  BlockingPool threads;
  WorkQueue queue(threads, /*width=*/2);
  std::promise<void> other_has_run;
  std::vector<int> order;
  queue.Run(1, {}, [&] { other_has_run.get_future().wait(); });
  for (int i = 0; i < 3; ++i) queue.Run(1, {}, [&, i] { order.push_back(i); });
  queue.Run(2, {}, [&] {
    order.push_back(-1);
    other_has_run.set_value();
  });
  threads.Stop();
  EXPECT_EQ(order, std::vector({-1, 0, 1, 2}));
}

TEST(WorkQueueTest, StoppedWorkRunsOnceWithoutWaitingForItsTurn) {
  BlockingPool threads;
  WorkQueue queue(threads, /*width=*/1);
  std::promise<void> stopped_has_run;
  std::vector<int> order;
  std::stop_source stop;
  queue.Run(0, {}, [&] { stopped_has_run.get_future().wait(); });
  queue.Run(0, {}, [&] { order.push_back(2); });
  queue.Run(0, stop.get_token(), [&] {
    order.push_back(1);
    stopped_has_run.set_value();
  });
  stop.request_stop();
  threads.Stop();
  EXPECT_EQ(order, std::vector({1, 2}));
}

}  // namespace
}  // namespace ferry::server
