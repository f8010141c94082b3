#include "server/device/cpu/cpu_queue.h"

#include <algorithm>
#include <cstring>

#include "core/limits.h"
#include "core/os/pages.h"
#include "kernels/cast/cast.h"
#include "kernels/copy/copy.h"
#include "kernels/fp8/fp8_plan.h"
#include "kernels/fp8/scaled_fp8.h"
#include "kernels/intervals/intervals.h"
#include "kernels/reduce/reduce.h"

namespace ferry::server {
namespace {

// Long enough to hide the cost of picking it up; short enough to balance, and to stop promptly.
constexpr int64_t kChunkBytes = 1 * kMiB;

// A kernel as a loop over [0, count), any part of which can run on its own.
struct Loop {
  int64_t count = 0;
  int64_t bytes_per_step = 1;
  absl::AnyInvocable<void(int64_t begin, int64_t end) const> run;
};

Loop AsLoop(WaitKernel) { return {}; }  // The host has no events.

// A step for each huge page. Once the kernel has refused one, which can be slow, none is asked for.
Loop OnHugePages(PrepareKernel kernel) {
  return {(kernel.size + kHugePageBytes - 1) / kHugePageBytes, kChunkBytes,
          [kernel, refused = std::make_shared<std::atomic<bool>>()](int64_t begin, int64_t end) {
            for (int64_t at = begin * kHugePageBytes; at < end * kHugePageBytes;
                 at += kHugePageBytes) {
              const int64_t size = std::min(kHugePageBytes, kernel.size - at);
              if (size == kHugePageBytes && !*refused && !MakeHugePage(kernel.data + at)) {
                *refused = true;
              }
              FaultIn(kernel.data + at, size);
              if (kernel.zero) std::memset(kernel.data + at, 0, size);
            }
          }};
}

Loop AsLoop(PrepareKernel kernel) {
  if (kernel.fault_in && kernel.size >= kHugePageBytes &&
      reinterpret_cast<uintptr_t>(kernel.data) % kHugePageBytes == 0) {
    return OnHugePages(kernel);
  }
  return {kernel.fault_in || kernel.zero ? kernel.size : 0, 1,
          [kernel](int64_t begin, int64_t end) {
            if (kernel.fault_in) FaultIn(kernel.data + begin, end - begin);
            if (kernel.zero) std::memset(kernel.data + begin, 0, end - begin);
          }};
}

// Steps through parts that are laid end to end, and calls `run(part, begin, end)` within each.
template <typename Part, typename Run>
Loop LoopOverParts(std::vector<Part> parts, int64_t Part::* length, int64_t bytes_per_step,
                   Run run) {
  std::vector<int64_t> starts = {0};
  for (const Part& part : parts) starts.push_back(starts.back() + part.*length);
  const int64_t count = starts.back();
  return {count, bytes_per_step,
          [parts = std::move(parts), starts = std::move(starts), run](int64_t begin, int64_t end) {
            for (auto i = std::ranges::upper_bound(starts, begin) - starts.begin() - 1;
                 starts[i] < end; ++i) {
              run(parts[i], std::max(begin, starts[i]) - starts[i],
                  std::min(end, starts[i + 1]) - starts[i]);
            }
          }};
}

Loop AsLoop(CopyKernel kernel) {
  using Source = CopyKernel::Source;
  int64_t written = 0;
  for (const Source& source : kernel.sources) written += std::ssize(source.to) * source.size;
  return LoopOverParts(
      std::move(kernel.sources), &Source::size, 1,
      [hint = StoreHintFor(written)](const Source& source, int64_t begin, int64_t end) {
        FanOut(source.from, source.to, begin, end - begin, hint);
      });
}

Loop AsLoop(ReduceKernel kernel) {
  using Part = ReduceKernel::Part;
  // A destination that was just read as a source is in the cache already.
  int64_t written = 0;
  for (const Part& part : kernel.parts) {
    for (const std::byte* destination : part.destinations) {
      if (std::ranges::count(part.sources, destination) == 0) written += part.count;
    }
  }
  const StoreHint hint = StoreHintFor(written * SizeOf(kernel.spec.to));
  return LoopOverParts(std::move(kernel.parts), &Part::count, SizeOf(kernel.spec.from),
                       [spec = kernel.spec, hint](const Part& part, int64_t begin, int64_t end) {
                         Reduce(spec, part.sources, part.destinations, begin, end, hint);
                       });
}

Loop AsLoop(CastKernel kernel) {
  const int64_t count = kernel.to.numel();
  const int64_t width = std::max(SizeOf(kernel.from.dtype), SizeOf(kernel.to.dtype));
  const StoreHint hint = StoreHintFor(kernel.to.bytes());
  return {count, width, [kernel = std::move(kernel), hint](int64_t begin, int64_t end) {
            Cast(kernel.from, kernel.to, begin, end, hint);
          }};
}

Loop AsLoop(IntervalsKernel kernel) {
  const int64_t count = kernel.plan->packed_count();
  const int64_t width = SizeOf(kernel.whole.dtype);
  const StoreHint hint = StoreHintFor(count * width);
  return {count, width, [kernel = std::move(kernel), width, hint](int64_t begin, int64_t end) {
            CopyIntervals(*kernel.plan, kernel.whole.data, kernel.packed, width, begin, end, hint);
          }};
}

Loop AsLoop(Fp8Kernel kernel) {
  return {kernel.count, SizeOf(kernel.conversion.wide),
          [kernel](int64_t begin, int64_t end) { RunFp8(kernel, begin, end); }};
}

Loop AsLoop(ScaledFp8Step step) {
  return {step.count, SizeOf(step.wide_dtype),
          [step](int64_t begin, int64_t end) { RunScaledFp8(step, begin, end); }};
}

// Whether it is done sooner than another thread could be woken for it. Now and then the answer is
// no anyway: each op that ends starts the next, so a long queue of them would keep the caller's
// thread.
bool RunsInline(const Loop& loop) {
  constexpr int64_t kLargestBytes = 64 * kKiB;
  constexpr int64_t kCostOfAnOp = 8 * kKiB;
  thread_local int64_t allowance = kChunkBytes;
  if (loop.count > kLargestBytes / loop.bytes_per_step) return false;
  allowance -= loop.count * loop.bytes_per_step + kCostOfAnOp;
  if (allowance > 0) return true;
  allowance = kChunkBytes;
  return false;
}

class CpuQueue : public Queue {
 public:
  explicit CpuQueue(ThreadPool& threads) : threads_(threads) {}

  void Launch(Kernel kernel, std::stop_token stop, Done done) override {
    Loop loop = std::visit([](auto& chosen) { return AsLoop(std::move(chosen)); }, kernel);
    if (loop.count > 0 && !stop.stop_requested() && RunsInline(loop)) {
      loop.run(0, loop.count);
      loop = {};
      return done(absl::OkStatus());
    }
    const int64_t steps = kChunkBytes / loop.bytes_per_step;
    const int64_t chunk_count = (loop.count + steps - 1) / steps;
    threads_.ParallelFor(
        chunk_count,
        [loop = std::move(loop), steps, stop](int64_t chunk) {
          if (stop.stop_requested()) return;
          loop.run(chunk * steps, std::min(loop.count, (chunk + 1) * steps));
        },
        [stop, done = std::move(done)]() mutable {
          done(stop.stop_requested() ? absl::CancelledError("stopped") : absl::OkStatus());
        });
  }

 private:
  ThreadPool& threads_;
};

class InliningQueue : public Queue {
 public:
  explicit InliningQueue(std::unique_ptr<Queue> queue) : queue_(std::move(queue)) {}

  void Launch(Kernel kernel, std::stop_token stop, Done done) override {
    const Loop loop = std::visit([](const auto& chosen) { return AsLoop(chosen); }, kernel);
    if (loop.count > kChunkBytes / loop.bytes_per_step) {
      return queue_->Launch(std::move(kernel), std::move(stop), std::move(done));
    }
    if (loop.count > 0) loop.run(0, loop.count);
    done(absl::OkStatus());
  }

 private:
  const std::unique_ptr<Queue> queue_;
};

}  // namespace

std::unique_ptr<Queue> WithShortKernelsInline(std::unique_ptr<Queue> queue) {
  return std::make_unique<InliningQueue>(std::move(queue));
}

std::unique_ptr<Queue> NewCpuQueue(ThreadPool& threads) {
  return std::make_unique<CpuQueue>(threads);
}

}  // namespace ferry::server
