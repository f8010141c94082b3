#pragma once

#include "server/device/cuda/cuda_arena.h"
#include "server/device/cuda/issuer.h"
#include "server/device/cuda/pipeline.h"
#include "server/device/device.h"

namespace ferry::server {

// What a GPU's queues share. They keep nothing of their own, since order comes from `done`.
struct CudaEngines {
  cuda::Gpu& gpu;
  CudaArenas& arenas;
  Issuer& issuer;
  Pipeline& pipeline;
  Queue& host;
};

}  // namespace ferry::server
