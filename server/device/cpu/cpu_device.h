#pragma once

#include <memory>

#include "server/device/device.h"
#include "server/runtime/thread_pool.h"

namespace ferry::server {

// Host memory, in sealed memfd arenas, with kernels on `threads`. Tests pass another `id` to stand
// in for a second device.
std::unique_ptr<Device> NewCpuDevice(ThreadPool& threads, DeviceId id = {});

}  // namespace ferry::server
