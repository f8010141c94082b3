// The seam between the daemon and a kind of memory. Nothing above it knows a CPU from a GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stop_token>
#include <string>

#include "core/os/unique_fd.h"
#include "core/status.h"
#include "server/device/device_id.h"
#include "server/device/kernel.h"

namespace ferry::server {

// What the processes that map an arena may do to it. The daemon can always write.
enum class Protection { kWritable, kReadOnly };

// One allocation that another process can map. It starts as zeros. Destroying a writable one on the
// host takes the memory back, even from a process that still maps it. A GPU's stays with those.
class Arena {
 public:
  virtual ~Arena() = default;

  // On the arena's device: only that device's kernels may follow it.
  virtual std::byte* base() const = 0;

  // A new descriptor to hand to a client.
  virtual absl::StatusOr<UniqueFd> Export() = 0;

  // Whether destroying it would take memory from a process that holds, or maps, a descriptor.
  virtual bool IsHeldElsewhere() const = 0;

  // Destroying an arena takes its memory from those processes too, unless this has been called.
  virtual void LeaveToHolders() = 0;
};

// A point in a GPU's stream, which either a client or the daemon may record.
class Event {
 public:
  virtual ~Event() = default;

  // For the client to open it with.
  virtual absl::StatusOr<std::string> Export() const = 0;
};

// Runs kernels. Any thread may launch.
class Queue {
 public:
  virtual ~Queue() = default;

  // Does not block, though a tiny kernel may end before this returns. When `done` runs, the kernel
  // touches no more memory, and on OK its results are visible to all. Order comes only from
  // launching after `done`. A stop request may end it early, with Cancelled.
  virtual void Launch(Kernel kernel, std::stop_token stop, Done done) = 0;
};

class Device {
 public:
  virtual ~Device() = default;

  virtual DeviceId id() const = 0;

  // Arena sizes are multiples of this.
  virtual int64_t granularity() const = 0;

  // Quick: the slow part is left to a PrepareKernel.
  virtual absl::StatusOr<std::unique_ptr<Arena>> Allocate(int64_t bytes, Protection protection) = 0;

  // Work on one queue never waits for work on another. A queue may be destroyed from `done`.
  virtual absl::StatusOr<std::unique_ptr<Queue>> NewQueue() = 0;

  virtual absl::StatusOr<std::unique_ptr<Event>> NewEvent() = 0;
};

}  // namespace ferry::server
