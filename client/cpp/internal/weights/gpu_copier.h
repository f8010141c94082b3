// Internal: the copies of weight sync to and from one GPU, by this process and with no daemon.
#pragma once

#include <memory>

#include "client/cpp/internal/memory/gpus.h"
#include "client/cpp/internal/weights/host_copy.h"

namespace ferry::internal {

// All copies go in the caller's stream, and have ended once Finish() has returned. A dense array
// takes one DMA. One that has gaps, or is cast, first takes a kernel, through scratch memory.
class GpuCopier {
 public:
  // Gets the scratch memory that copying these arrays to or from the host needs.
  static absl::StatusOr<GpuCopier> Open(Gpus& gpus, int ordinal,
                                        absl::Span<const PackedArray> arrays);

  cuda::Gpu& gpu() const { return stream_->gpu(); }

  absl::Status Download(const PackedArray& packed, std::byte* host);
  absl::Status Upload(const std::byte* host, const PackedArray& packed);

  // Whether a copy engine can do it: it has no cast, and its rows are dense.
  static bool CanUpload(const TileCopy& tile);
  absl::Status Upload(absl::Span<const TileCopy> tiles);
  absl::Status Zero(const Array& array);

  absl::Status Finish() { return stream_->Synchronize(); }

 private:
  std::unique_ptr<cuda::Stream> stream_;
  std::unique_ptr<cuda::Memory> scratch_;
};

// Within the GPU. Requires an array that is plain, or is not cast.
absl::Status PackOnGpu(cuda::Stream& stream, const Array& array, DType dtype, std::byte* dense);

}  // namespace ferry::internal
