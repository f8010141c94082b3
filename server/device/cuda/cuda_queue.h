#pragma once

#include <memory>

#include "server/device/cuda/cuda_engines.h"

namespace ferry::server {

// `engines` must outlive the queue's work.
std::unique_ptr<Queue> NewCudaQueue(const CudaEngines& engines);

}  // namespace ferry::server
