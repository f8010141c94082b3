// Starts the driver, and finds its GPUs.
#include <array>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "core/mutex.h"
#include "kernels/cuda/driver_gpu.h"

namespace ferry::cuda {
namespace {

std::string FormatVersion(int version) {
  return absl::StrCat(version / 1000, ".", version % 1000 / 10);
}

std::string FormatUuid(const CUuuid& uuid) {
  std::string text = absl::BytesToHexString({uuid.bytes, sizeof(uuid.bytes)});
  for (const int place : {20, 16, 12, 8}) text.insert(place, "-");
  return "GPU-" + text;
}

absl::Status CheckStart(const Api& api, CUresult result) {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  if (result == CUDA_ERROR_NO_DEVICE) {
    return absl::UnavailableError(
        "the CUDA driver shows no GPU; check CUDA_VISIBLE_DEVICES, and a container's --gpus");
  }
  return absl::UnavailableError("the CUDA driver does not start (" + api.NameOf(result) +
                                "); check that nvidia-smi works, or reboot after an upgrade");
}

absl::StatusOr<std::unique_ptr<Gpu>> FindGpu(const Api& api, int ordinal) {
  CUdevice device = 0;
  CUuuid uuid = {};
  std::array<char, 256> model = {};
  size_t memory = 0;
  FERRY_RETURN_IF_ERROR(CheckStart(api, api.cuDeviceGet(&device, ordinal)));
  FERRY_RETURN_IF_ERROR(CheckStart(api, api.cuDeviceGetUuid(&uuid, device)));
  FERRY_RETURN_IF_ERROR(CheckStart(api, api.cuDeviceGetName(model.data(), 255, device)));
  FERRY_RETURN_IF_ERROR(CheckStart(api, api.cuDeviceTotalMem(&memory, device)));

  absl::Status status;
  const auto attribute = [&](CUdevice_attribute name) {
    int value = 0;
    status.Update(CheckStart(api, api.cuDeviceGetAttribute(&value, name, device)));
    return value;
  };
  const int mode = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_MODE);
  GpuInfo info = {
      .device = absl::StrCat("cuda:", ordinal),
      .ordinal = ordinal,
      .uuid = FormatUuid(uuid),
      .model = model.data(),
      .capability = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                    attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
      .memory_bytes = static_cast<int64_t>(memory),
      .compute_mode = mode == CU_COMPUTEMODE_DEFAULT      ? "DEFAULT"
                      : mode == CU_COMPUTEMODE_PROHIBITED ? "PROHIBITED"
                                                          : "EXCLUSIVE_PROCESS",
      .shares_memory =
          attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) != 0};
  FERRY_RETURN_IF_ERROR(status);
  return std::make_unique<DriverGpu>(api, device, std::move(info));
}

absl::StatusOr<Driver> Start() {
  FERRY_ASSIGN_OR_RETURN(const Api api, Api::Open());
  FERRY_RETURN_IF_ERROR(CheckStart(api, api.cuInit(0)));
  int version = 0;
  FERRY_RETURN_IF_ERROR(CheckStart(api, api.cuDriverGetVersion(&version)));
  if (version / 1000 < CUDA_VERSION / 1000) {
    return absl::UnavailableError(absl::StrFormat(
        "the driver runs CUDA %s, and this build has kernels for %s; install a newer NVIDIA "
        "driver, or build with an older nvcc",
        FormatVersion(version), FormatVersion(CUDA_VERSION)));
  }
  int count = 0;
  FERRY_RETURN_IF_ERROR(CheckStart(api, api.cuDeviceGetCount(&count)));
  if (count == 0) return CheckStart(api, CUDA_ERROR_NO_DEVICE);

  std::vector<std::unique_ptr<Gpu>> found;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    FERRY_ASSIGN_OR_RETURN(found.emplace_back(), FindGpu(api, ordinal));
  }
  Driver driver = {FormatVersion(version)};
  for (std::unique_ptr<Gpu>& gpu : found) driver.gpus.push_back(gpu.release());
  return driver;
}

}  // namespace

absl::StatusOr<const Driver*> LoadDriver() {
  static Mutex mutex;
  static const Driver* driver = nullptr;  // Never destroyed: threads may use it during exit.
  const MutexLock lock(mutex);
  if (driver == nullptr) {
    FERRY_ASSIGN_OR_RETURN(Driver started, Start());
    driver = new Driver(std::move(started));
  }
  return driver;
}

}  // namespace ferry::cuda
