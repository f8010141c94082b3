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
enum class Protection {
  kWritable,
  kReadOnly,
  // Until Seal() it is writable. After that, only the mappings that were made before can write.
  kSealable,
};

// Tells apart the clients that an arena has been exported to.
enum class HolderId : int64_t {};

// One allocation that another process can map. It starts as zeros. Destroying a writable one on the
// host takes the memory back, even from a process that still maps it. A sealed one's pages, and a
// GPU's, stay until the last process has unmapped them.
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  virtual ~Arena() { destroyed_.request_stop(); }

  // On the arena's device: only that device's kernels may follow it.
  virtual std::byte* base() const = 0;

  // A new descriptor to hand to a client.
  virtual absl::StatusOr<UniqueFd> Export(HolderId holder) = 0;

  // Whether that client's descriptor is still open or mapped, in any process.
  virtual bool IsHeldBy(HolderId holder) const = 0;

  // Destroying an arena takes its memory from those processes too, unless this has been called.
  virtual void LeaveToHolders() = 0;

  // Requires Protection::kSealable. Repeating it is harmless.
  virtual absl::Status Seal() { return absl::OkStatus(); }

  std::stop_token destroyed() const { return destroyed_.get_token(); }

 private:
  std::stop_source destroyed_;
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
