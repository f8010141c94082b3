#pragma once

#include <memory>

#include "server/device/device.h"
#include "server/runtime/thread_pool.h"

namespace ferry::server {

// Cuts each kernel into chunks of equal bytes, and spreads them over `threads`.
std::unique_ptr<Queue> NewCpuQueue(ThreadPool& threads);

// For a thread that has nothing to do until its kernel ends. It runs a kernel of one chunk itself,
// which spares it two wake-ups, and gives longer ones to `queue`.
std::unique_ptr<Queue> WithShortKernelsInline(std::unique_ptr<Queue> queue);

}  // namespace ferry::server
