// The CUDA driver, opened at run time, for the daemon and its clients alike. No caller sees CUDA's
// headers, so a build without them differs in one file.
//
// Any thread may call any method. All work in a GPU's primary context, which PyTorch uses too, and
// leave the thread's current context as it was.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/os/unique_fd.h"
#include "core/status.h"

namespace ferry::cuda {

class Gpu;

// A point in a stream. One that has never been recorded counts as complete.
class Event {
 public:
  virtual ~Event() = default;

  virtual absl::StatusOr<bool> IsComplete() const = 0;

  // For Gpu::ImportEvent() in another process. Requires an event that was made for that.
  virtual absl::StatusOr<std::string> Export() const = 0;
};

// Memory that is mapped in this process. No stream may still use it when it is destroyed. A GPU's
// memory is freed once every process has let go of it.
class Memory {
 public:
  virtual ~Memory() = default;

  virtual std::byte* data() const = 0;

  // For Gpu::Import() in another process.
  virtual absl::StatusOr<UniqueFd> Export() const = 0;

  // Lets copies to `peer` take the direct link, if there is one.
  virtual absl::Status ShareWith(Gpu& peer) = 0;
};

// A kernel in an image that nvcc has made.
struct KernelName {
  const char* image;
  std::string name;
};

// Work runs in order, and later than the call. Memory must stay until it has.
class Stream {
 public:
  virtual ~Stream() = default;

  virtual Gpu& gpu() const = 0;
  virtual void* handle() const = 0;  // The CUstream.

  // Between this GPU and itself or the host. Host memory that is not pinned is read at once.
  virtual absl::Status Copy(std::byte* to, const std::byte* from, int64_t size) = 0;
  // From the host to this GPU. Each stride is at least `row_bytes`, and below 2 GiB.
  virtual absl::Status UploadRows(std::byte* to, int64_t to_stride, const std::byte* from,
                                  int64_t from_stride, int64_t row_bytes, int64_t rows) = 0;
  virtual absl::Status CopyFromPeer(std::byte* to, Gpu& peer, const std::byte* from,
                                    int64_t size) = 0;
  virtual absl::Status Zero(std::byte* data, int64_t size) = 0;

  // Each block has kBlockThreads. `arguments` is the kernel's one parameter.
  virtual absl::Status Launch(const KernelName& kernel, int64_t block_count,
                              const void* arguments) = 0;

  virtual absl::Status Record(Event& event) = 0;

  // Later work waits for the event as it has been recorded so far.
  virtual absl::Status Wait(const Event& event) = 0;

  virtual absl::StatusOr<bool> IsIdle() const = 0;
  virtual absl::StatusOr<bool> IsCapturing() const = 0;  // Into a CUDA graph.
  virtual absl::Status Synchronize() const = 0;
};

struct GpuInfo {
  std::string device;  // "cuda:N", as this process counts.
  int ordinal = 0;
  std::string uuid;  // As nvidia-smi prints it.
  std::string model;
  int capability = 0;  // 90 for sm_90.
  int64_t memory_bytes = 0;
  std::string compute_mode;  // "DEFAULT", "EXCLUSIVE_PROCESS" or "PROHIBITED".
  bool shares_memory = false;
};

// Unavailable, with the remedy, if the daemon and a trainer could not share this GPU.
absl::Status CheckUsable(const GpuInfo& info);

// A Gpu lives as long as the process. Its context, some hundred MB, is made on first use.
class Gpu {
 public:
  virtual ~Gpu() = default;

  virtual const GpuInfo& info() const = 0;

  // For a thread that calls a library which goes by the current context.
  virtual absl::Status MakeCurrent() = 0;

  // The sizes of Allocate() and Import() are multiples of this.
  virtual absl::StatusOr<int64_t> Granularity() = 0;

  // Uninitialized memory. ResourceExhausted if the GPU is full.
  virtual absl::StatusOr<std::unique_ptr<Memory>> Allocate(int64_t size) = 0;
  virtual absl::StatusOr<std::unique_ptr<Memory>> Import(int fd, int64_t size) = 0;

  // Host memory that the copy engines can reach.
  virtual absl::StatusOr<std::shared_ptr<std::byte>> AllocatePinned(int64_t size) = 0;

  // Lets the copy engines of all GPUs reach mapped pages, until the result is dropped.
  virtual absl::StatusOr<std::shared_ptr<void>> Register(std::byte* data, int64_t size,
                                                         bool is_read_only) = 0;

  // A non-blocking stream: it does not synchronize with the default stream.
  virtual absl::StatusOr<std::unique_ptr<Stream>> NewStream() = 0;

  // Someone else's CUstream. Null is the default stream.
  virtual std::unique_ptr<Stream> BorrowStream(void* handle) = 0;

  virtual absl::StatusOr<std::unique_ptr<Event>> NewEvent(bool for_export) = 0;
  virtual absl::StatusOr<std::unique_ptr<Event>> ImportEvent(const std::string& handle) = 0;

  // Blocks until all streams of this process have done the work that they have now.
  virtual absl::Status Synchronize() = 0;

  // Some errors, such as an illegal address, last until the process exits. After the first, every
  // call fails with failure(). Fail() declares one that the driver has not reported.
  virtual absl::Status failure() const = 0;
  virtual void Fail(absl::string_view cause) = 0;

  // The callback runs under a lock, so it must not use this GPU.
  virtual void OnFailure(std::function<void(const absl::Status&)> callback) = 0;
};

struct Driver {
  std::string version;     // The newest CUDA that the driver runs, as in "13.0".
  std::vector<Gpu*> gpus;  // By ordinal. At least one.
};

// Opens libcuda.so.1 on first use, which can take seconds. Errors give the remedy: NotFound if
// there is no driver, and Unavailable if it is of no use, as it is to a build without CUDA.
absl::StatusOr<const Driver*> LoadDriver();

}  // namespace ferry::cuda
