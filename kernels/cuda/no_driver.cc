// Stands in for driver.cc where the build has no CUDA toolkit.
#include "kernels/cuda/gpu.h"

namespace ferry::cuda {

absl::StatusOr<const Driver*> LoadDriver() {
  return absl::UnavailableError(
      "this build of Tensorferry has no CUDA, because it found no nvcc; run ./dev cuda, and build "
      "again");
}

}  // namespace ferry::cuda
