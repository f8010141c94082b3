// Stands in for driver.cc where the build has no CUDA toolkit.
#include "core/os/shared_library.h"
#include "kernels/cuda/gpu.h"

namespace ferry::cuda {

absl::StatusOr<const Driver*> LoadDriver() {
  // On a machine with no driver, such a build lacks nothing.
  const bool has_driver = SharedLibrary::Open("libcuda.so.1").ok();
  return absl::Status(
      has_driver ? absl::StatusCode::kUnavailable : absl::StatusCode::kNotFound,
      "this build of Tensorferry has no CUDA, because it found no nvcc; run ./dev cuda, and build "
      "again");
}

}  // namespace ferry::cuda
