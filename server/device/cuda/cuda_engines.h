#pragma once

#include "server/device/cuda/cuda_arena.h"
#include "server/device/cuda/issuer.h"
#include "server/device/cuda/pipeline.h"
#include "server/device/device.h"

namespace ferry::server {

// What a GPU's queues share. A queue has no state: callers order kernels by waiting for `done`.
struct CudaEngines {
  cuda::Gpu& gpu;
  CudaArenas& arenas;
  Issuer& issuer;
  Pipeline& pipeline;
  Queue& host;
};

}  // namespace ferry::server
