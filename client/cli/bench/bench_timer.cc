#include "client/cli/bench/bench_timer.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <thread>

namespace ferry::cli {
namespace {

using Clock = std::chrono::steady_clock;

double Seconds(Clock::duration duration) { return std::chrono::duration<double>(duration).count(); }

}  // namespace

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void BenchTimer::PrintHeader() const {
  absl::PrintF(
      "# Medians of %d runs, as a client sees them. memcpy runs on %d threads, as the daemon "
      "does,\n"
      "# and copies the op's wider side. Every result is checked.\n",
      repeats_, thread_count_);
  absl::PrintF("%-16s %-28s %8s %9s %7s %10s %7s\n", "# op", "case", "MB", "ms", "GB/s",
               "memcpy ms", "ratio");
}

absl::Status BenchTimer::Measure(const Row& row, absl::FunctionRef<absl::Status()> op,
                                 absl::FunctionRef<void()> clear,
                                 absl::FunctionRef<absl::Status()> check) const {
  std::vector<double> op_times;
  std::vector<double> copy_times;
  for (int run = 0; run <= repeats_; ++run) {
    const double copy_time = TimeCopies(row.baseline);
    const Clock::time_point start = Clock::now();
    FERRY_RETURN_IF_ERROR(op());
    if (run == 0) continue;  // A warm-up.
    op_times.push_back(Seconds(Clock::now() - start));
    copy_times.push_back(copy_time);
  }
  clear();
  FERRY_RETURN_IF_ERROR(op());
  FERRY_RETURN_IF_ERROR(Annotate(check(), row.op + ", " + row.variant));

  double bytes = 0;
  for (const Memcpy& copy : row.baseline) bytes += static_cast<double>(copy.size);
  const double op_time = Median(op_times);
  const double copy_time = Median(copy_times);
  absl::PrintF("%-16s %-28s %8.1f %9.2f %7.1f %10.2f %7.2f\n", row.op, row.variant, bytes / 1e6,
               op_time * 1e3, bytes / 1e9 / op_time, copy_time * 1e3, op_time / copy_time);
  std::fflush(stdout);
  return absl::OkStatus();
}

// From the first thread's start to the last one's end, so that starting threads is not counted.
double BenchTimer::TimeCopies(const std::vector<Memcpy>& copies) const {
  std::vector<Clock::time_point> starts(thread_count_);
  std::vector<Clock::time_point> ends(thread_count_);
  std::atomic<int> absent = thread_count_;
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < thread_count_; ++thread) {
    threads.emplace_back([&, thread] {
      // Spinning, because a thread that slept might wake on a core that another is using.
      for (--absent; absent > 0;) {
      }
      starts[thread] = Clock::now();
      for (const Memcpy& copy : copies) {
        const int64_t begin = copy.size * thread / thread_count_;
        std::memcpy(copy.to + begin, copy.from + begin,
                    copy.size * (thread + 1) / thread_count_ - begin);
      }
      ends[thread] = Clock::now();
    });
  }
  threads.clear();
  return Seconds(std::ranges::max(ends) - std::ranges::min(starts));
}

}  // namespace ferry::cli
