#include "server/device/cpu/cpu_queue.h"

#include "core/limits.h"
#include "tests/harness/bytes.h"
#include "tests/harness/matchers.h"

namespace ferry::server {
namespace {

// How many bytes of `out` a kernel has written after one turn on the pool, which is the share that
// a thread takes at a time. The kernel must write no kGuard.
int64_t BytesOfOneChunk(const Kernel& kernel, Bytes& out) {
  std::ranges::fill(out, kGuard);
  ThreadPool threads(1);
  const auto queue = NewCpuQueue(threads);
  std::stop_source stop;
  threads.Run([&] {
    queue->Launch(kernel, stop.get_token(),
                  [](absl::Status status) { EXPECT_TRUE(absl::IsCancelled(status)); });
    threads.Run([&] { stop.request_stop(); });
  });
  threads.Stop();
  return std::ssize(out) - std::ranges::count(out, kGuard);
}

TEST(CpuQueueTest, SplitsIntervalsByBytesHoweverManyThereAre) {
  Bytes whole(8 * kMiB), packed(8 * kMiB);
  for (const int64_t length : {2 * kMiB, int64_t{1000}, int64_t{1}}) {
    std::vector<Interval> intervals;
    for (int64_t start = 0; start + length <= 2 * kMiB; start += length) {
      intervals.push_back({start, start + length});
    }
    const auto plan = std::make_shared<IntervalPlan>(
        Must(IntervalPlan::Make(intervals, 2 * kMiB, IntervalPlan::Direction::kSlice)));
    EXPECT_EQ(BytesOfOneChunk(IntervalsKernel{plan, {whole.data(), DType::kInt32}, packed.data()},
                              packed),
              kMiB)
        << length;
  }
}

TEST(CpuQueueTest, SplitsFp8ByTheWiderSide) {
  Bytes codes(kMiB), floats(4 * kMiB);
  EXPECT_EQ(
      BytesOfOneChunk(Fp8Kernel{{}, /*encode=*/false, codes.data(), floats.data(), kMiB}, floats),
      kMiB);
}

}  // namespace
}  // namespace ferry::server
