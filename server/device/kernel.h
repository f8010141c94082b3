// Work for a device, as plain values. Everything here has been checked, and whoever launches it
// keeps the memory alive. An address is on the device that runs the kernel, except that a GPU's
// copies and casts may have one side on another device, if they do not broadcast.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <variant>
#include <vector>

#include "core/shape.h"
#include "kernels/fp8/fp8_plan.h"
#include "kernels/fp8/scaled_fp8_step.h"
#include "kernels/intervals/interval_plan.h"
#include "kernels/reduce/reduce.h"

namespace ferry::server {

class Event;

// Ends once the event is complete.
struct WaitKernel {
  const Event* event = nullptr;
};

// Makes new memory ready, so that later kernels take no page faults.
struct PrepareKernel {
  std::byte* data = nullptr;
  int64_t size = 0;
  bool fault_in = false;
  bool zero = false;
};

// Copies each source to each of its destinations.
struct CopyKernel {
  struct Source {
    const std::byte* from = nullptr;
    std::vector<std::byte*> to;
    int64_t size = 0;
  };
  std::vector<Source> sources;
};

// See kernels/reduce/reduce.h. The parts are independent of each other. Only for the host.
struct ReduceKernel {
  struct Part {
    std::vector<const std::byte*> sources;
    std::vector<std::byte*> destinations;
    int64_t count = 0;
  };
  ReduceSpec spec;
  std::vector<Part> parts;
};

// See kernels/cast/cast.h.
struct CastKernel {
  TensorView from;
  TensorView to;
};

// See kernels/intervals/intervals.h.
struct IntervalsKernel {
  std::shared_ptr<const IntervalPlan> plan;
  TensorView whole;
  std::byte* packed = nullptr;
};

using Kernel = std::variant<WaitKernel, PrepareKernel, CopyKernel, ReduceKernel, CastKernel,
                            IntervalsKernel, Fp8Kernel, ScaledFp8Step>;

}  // namespace ferry::server
