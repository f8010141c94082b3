#include "kernels/cuda/api.h"

#include "absl/strings/str_cat.h"
#include "core/os/shared_library.h"

namespace ferry::cuda {

absl::StatusOr<Api> Api::Open() {
  absl::StatusOr<SharedLibrary> library = SharedLibrary::Open("libcuda.so.1");
  if (!library.ok()) {
    return absl::NotFoundError(
        absl::StrCat("there is no CUDA driver (", library.status().message(),
                     "); install NVIDIA's, or start the container with --gpus"));
  }
  Api api;
#define FERRY_QUOTE(symbol) #symbol
#define FERRY_BIND(function) library->Bind(FERRY_QUOTE(function), api.function);
  FERRY_CUDA_FUNCTIONS(FERRY_BIND)
  if (library->status().ok()) return api;
  return absl::UnavailableError(
      absl::StrCat(library->status().message(), "; install a newer NVIDIA driver"));
}

std::string Api::NameOf(CUresult result) const {
  const char* name = nullptr;
  return cuGetErrorName(result, &name) == CUDA_SUCCESS ? name : absl::StrCat("CUDA error ", result);
}

}  // namespace ferry::cuda
