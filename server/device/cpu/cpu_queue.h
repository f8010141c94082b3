#pragma once

#include <memory>

#include "server/device/device.h"
#include "server/runtime/thread_pool.h"

namespace ferry::server {

// Cuts each kernel into chunks of equal bytes, and spreads them over `threads`.
std::unique_ptr<Queue> NewCpuQueue(ThreadPool& threads);

}  // namespace ferry::server
