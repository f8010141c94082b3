#include "server/device/cpu/cpu_queue.h"

#include <algorithm>
#include <cstring>

#include "core/limits.h"
#include "core/pages.h"
#include "kernels/cast/cast.h"
#include "kernels/copy/copy.h"
#include "kernels/fp8/fp8.h"
#include "kernels/intervals/intervals.h"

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

Loop AsLoop(PrepareKernel kernel) {
  return {kernel.fault_in || kernel.zero ? kernel.size : 0, 1,
          [kernel](int64_t begin, int64_t end) {
            if (kernel.fault_in) FaultIn(kernel.data + begin, end - begin);
            if (kernel.zero) std::memset(kernel.data + begin, 0, end - begin);
          }};
}

// Steps through the sources' bytes, laid end to end.
Loop AsLoop(CopyKernel kernel) {
  int64_t copy_count = 0;
  for (const CopyKernel::Source& source : kernel.sources) copy_count += std::ssize(source.to);
  const StoreHint hint = StoreHintFor(copy_count * kernel.size);
  const int64_t count = std::ssize(kernel.sources) * kernel.size;
  return {count, 1, [kernel = std::move(kernel), hint](int64_t begin, int64_t end) {
            while (begin < end) {
              const CopyKernel::Source& source = kernel.sources[begin / kernel.size];
              const int64_t offset = begin % kernel.size;
              const int64_t size = std::min(end - begin, kernel.size - offset);
              FanOut(source.from, source.to, offset, size, hint);
              begin += size;
            }
          }};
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
  const int64_t width = kernel.element_bytes;
  const StoreHint hint = StoreHintFor(count * width);
  return {count, width, [kernel = std::move(kernel), width, hint](int64_t begin, int64_t end) {
            CopyIntervals(*kernel.plan, kernel.whole, kernel.packed, width, begin, end, hint);
          }};
}

Loop AsLoop(Fp8Kernel kernel) {
  const int64_t width = SizeOf(kernel.conversion.wide);
  const int64_t in_width = kernel.encode ? width : 1;
  const int64_t out_width = kernel.encode ? 1 : width;
  const StoreHint hint = StoreHintFor(kernel.count * out_width);
  return {kernel.count, width, [=](int64_t begin, int64_t end) {
            const auto convert = kernel.encode ? EncodeFp8 : DecodeFp8;
            convert(kernel.conversion, kernel.in + begin * in_width, kernel.out + begin * out_width,
                    end - begin, hint);
          }};
}

class CpuQueue : public Queue {
 public:
  explicit CpuQueue(ThreadPool& threads) : threads_(threads) {}

  void Launch(Kernel kernel, std::stop_token stop, Done done) override {
    Loop loop = std::visit([](auto& chosen) { return AsLoop(std::move(chosen)); }, kernel);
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

}  // namespace

std::unique_ptr<Queue> NewCpuQueue(ThreadPool& threads) {
  return std::make_unique<CpuQueue>(threads);
}

}  // namespace ferry::server
