#include "server/device/cuda/cuda_queue.h"

#include "kernels/fp8/cuda_fp8.h"
#include "kernels/intervals/cuda_intervals.h"
#include "server/device/cuda/cuda_event.h"
#include "server/device/cuda/cuda_moves.h"
#include "server/runtime/wait_group.h"

namespace ferry::server {
namespace {

// Polls from the host. A stream that waited on the event of a dead trainer would never drain, and a
// collective that waited on the GPU would take GPU time from the trainers.
void Run(const CudaEngines& engines, WaitKernel kernel, std::stop_token stop, Done done) {
  engines.issuer.Poll(
      [&event = CudaEvent::Of(*kernel.event), stop]() -> absl::StatusOr<bool> {
        if (stop.stop_requested()) return absl::CancelledError("stopped");
        return event.IsComplete();
      },
      std::move(done));
}

void Run(const CudaEngines& engines, PrepareKernel kernel, std::stop_token, Done done) {
  if (!kernel.zero) return done(engines.gpu.failure());
  engines.issuer.Run(
      [kernel](cuda::Stream& stream) { return stream.Zero(kernel.data, kernel.size); },
      std::move(done));
}

void Run(const CudaEngines& engines, const CopyKernel& kernel, std::stop_token stop, Done done) {
  const WaitGroup parts(std::move(done));
  for (const auto& [from, destinations, size] : kernel.sources) {
    for (std::byte* const to : destinations) {
      Move(engines, {const_cast<std::byte*>(from), DType::kUInt8, {size}},
           {to, DType::kUInt8, {size}}, stop, parts.Part());
    }
  }
}

void Run(const CudaEngines&, const ReduceKernel&, std::stop_token, Done done) {
  done(absl::InternalError("a reduction was launched on a GPU"));
}

void Run(const CudaEngines& engines, const CastKernel& kernel, std::stop_token stop, Done done) {
  Move(engines, kernel.from, kernel.to, std::move(stop), std::move(done));
}

// The GPU reads only the plan, which is the daemon's own checked copy of the list.
void Run(const CudaEngines& engines, IntervalsKernel kernel, std::stop_token stop, Done done) {
  constexpr int64_t kRunBytes = sizeof(IntervalPlan::Run);
  const int64_t count = std::ssize(kernel.plan->runs()) - 1;
  const auto carry = [&engines, kernel](int64_t begin, int64_t end, Pipeline::Slot slot,
                                        Done carried) {
    const auto runs = kernel.plan->runs().subspan(begin, end - begin + 1);
    std::ranges::copy(runs, reinterpret_cast<IntervalPlan::Run*>(slot.pinned));
    engines.issuer.Run(
        [kernel, runs, slot](cuda::Stream& stream) {
          FERRY_RETURN_IF_ERROR(
              stream.Copy(slot.on_gpu, slot.pinned, std::ssize(runs) * kRunBytes));
          return cuda::CopyIntervals(stream, kernel.plan->direction(), runs, slot.on_gpu,
                                     {kernel.whole.data, kernel.whole.dtype, kernel.whole.shape},
                                     kernel.packed);
        },
        std::move(carried));
  };
  engines.pipeline.Run(count, Pipeline::kChunkBytes / kRunBytes - 1, carry, std::move(stop),
                       std::move(done));
}

void Run(const CudaEngines& engines, Fp8Kernel kernel, std::stop_token, Done done) {
  engines.issuer.Run(
      [kernel](cuda::Stream& stream) {
        const auto convert = kernel.encode ? cuda::EncodeFp8 : cuda::DecodeFp8;
        return convert(stream, kernel.conversion, kernel.in, kernel.out, kernel.count);
      },
      std::move(done));
}

void Run(const CudaEngines& engines, ScaledFp8Step step, std::stop_token, Done done) {
  engines.issuer.Run([step](cuda::Stream& stream) { return cuda::RunScaledFp8(stream, step); },
                     std::move(done));
}

class CudaQueue : public Queue {
 public:
  explicit CudaQueue(const CudaEngines& engines) : engines_(engines) {}

  void Launch(Kernel kernel, std::stop_token stop, Done done) override {
    std::visit([&](auto& chosen) { Run(engines_, std::move(chosen), stop, std::move(done)); },
               kernel);
  }

 private:
  const CudaEngines& engines_;
};

}  // namespace

std::unique_ptr<Queue> NewCudaQueue(const CudaEngines& engines) {
  return std::make_unique<CudaQueue>(engines);
}

}  // namespace ferry::server
