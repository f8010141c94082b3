#include "kernels/cuda/gpu.h"

namespace ferry::cuda {

absl::Status CheckUsable(const GpuInfo& info) {
  if (info.capability < 80) {
    return absl::UnavailableError(
        absl::StrFormat("%s has compute capability %d.%d; use a GPU of 8.0 or later", info.device,
                        info.capability / 10, info.capability % 10));
  }
  if (info.compute_mode != "DEFAULT") {
    return absl::UnavailableError(
        absl::StrFormat("%s is in compute mode %s, so the daemon and a trainer cannot share it; "
                        "run nvidia-smi -i %s -c DEFAULT",
                        info.device, info.compute_mode, info.uuid));
  }
  if (info.shares_memory) return absl::OkStatus();
  return absl::UnavailableError(
      info.device + " cannot share memory by descriptor; use NVIDIA's Linux driver, outside WSL");
}

}  // namespace ferry::cuda
