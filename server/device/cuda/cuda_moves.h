#pragma once

#include <stop_token>

#include "core/shape.h"
#include "server/device/cuda/cuda_engines.h"

namespace ferry::server {

// A casting copy within this GPU, into it from any device, or out of it to the host. Only the first
// may broadcast. To or from the host, the narrower dtype crosses the bus.
void Move(const CudaEngines& engines, const TensorView& from, const TensorView& to,
          std::stop_token stop, Done done);

}  // namespace ferry::server
