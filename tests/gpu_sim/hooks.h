// What the simulated collective libraries need of the simulated driver, beyond CUDA's own API.
#pragma once

#include "tests/gpu_sim/sim.h"

namespace gpu_sim {

// libcuda.so.1 exports one as `gpu_sim_hooks`.
struct Hooks {
  decltype(&CurrentGpu) current_gpu;
  decltype(&cuCtxSetCurrent) set_current;
  decltype(&Enqueue) enqueue;
  decltype(&Reach) reach;
  decltype(&IsTold) is_told;
  decltype(&Refuse) refuse;
};

}  // namespace gpu_sim
