// Internal: a thread that frees memory once that is safe. Any thread may call these functions.
#pragma once

#include <memory>

#include "kernels/cuda/gpu.h"

namespace ferry::internal {

// Drops `held` once the GPU has done the work that this process has given it so far. A program may
// drop a view right after it has launched a kernel on it, on a stream that we know nothing of.
void DropWhenIdle(cuda::Gpu& gpu, std::shared_ptr<void> held);

// For a thread that must not wait while gigabytes are unmapped.
void DropSoon(std::shared_ptr<void> held);

// Holds a mapping for a moment, in case its arena is used again. Not for long, since the daemon
// cannot free memory that this process maps.
void KeepAWhile(std::shared_ptr<void> mapping);

// For when memory is short: frees all deferred memory as soon as possible, waiting up to 10 s.
void FlushDeferredFrees();

}  // namespace ferry::internal
