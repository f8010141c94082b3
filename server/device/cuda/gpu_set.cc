#include "server/device/cuda/gpu_set.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "core/text.h"
#include "server/runtime/log.h"

namespace ferry::server {
namespace {

bool IsCalled(const cuda::Gpu& gpu, const std::string& name) {
  return gpu.info().device == name || absl::EqualsIgnoreCase(gpu.info().uuid, name);
}

cuda::Gpu* Find(const std::vector<cuda::Gpu*>& gpus, const std::string& name) {
  const auto found =
      std::ranges::find_if(gpus, [&](const cuda::Gpu* gpu) { return IsCalled(*gpu, name); });
  return found == gpus.end() ? nullptr : *found;
}

}  // namespace

GpuSet::~GpuSet() {
  for (CudaDevice* device : opened()) device->gpu().OnFailure(nullptr);
}

absl::StatusOr<std::vector<cuda::Gpu*>> GpuSet::Served() const {
  if (choice_ && choice_->empty()) {
    return absl::NotFoundError("ferryd has --gpus=none; restart it without");
  }
  FERRY_ASSIGN_OR_RETURN(const cuda::Driver* driver, cuda::LoadDriver());
  if (!choice_) return driver->gpus;
  std::vector<cuda::Gpu*> served;
  for (const std::string& name : *choice_) {
    cuda::Gpu* const gpu = Find(driver->gpus, name);
    if (gpu == nullptr) {
      return InvalidArgument("there is no GPU %s; give a number below %d, or a whole UUID",
                             Quote(name), driver->gpus.size());
    }
    if (std::ranges::count(served, gpu) == 0) served.push_back(gpu);
  }
  return served;
}

absl::StatusOr<CudaDevice*> GpuSet::Open(const std::string& name) {
  if (CudaDevice* const device = FindOpened(name)) return device;
  const absl::StatusOr<std::vector<cuda::Gpu*>> served = Served();
  if (!served.ok()) {
    return absl::UnavailableError(absl::StrFormat("this daemon has only cpu, and no device %s: %s",
                                                  Printable(name, 100), served.status().message()));
  }
  cuda::Gpu* const gpu = Find(*served, name);
  if (gpu == nullptr) {
    std::string names = "cpu";
    for (const cuda::Gpu* other : *served) absl::StrAppend(&names, ", ", other->info().device);
    return absl::UnavailableError(absl::StrFormat(
        "this daemon has no device %s, only %s; check its --gpus and its CUDA_VISIBLE_DEVICES",
        Printable(name, 100), names));
  }

  const MutexLock opening(opening_mutex_);
  if (CudaDevice* const device = FindOpened(name)) return device;
  FERRY_ASSIGN_OR_RETURN(std::unique_ptr<CudaDevice> device,
                         CudaDevice::Open(*gpu, arenas_, threads_));
  const DeviceId id = device->id();
  LogInfo("opened %s, %s, %s", id.ToString(), Quote(gpu->info().model), gpu->info().uuid);
  Report(id, absl::OkStatus());
  gpu->OnFailure([this, id](const absl::Status& failure) {
    Log(Severity::kError, failure.message(), {{"event", "gpu_failed"}});
    Report(id, failure);
  });
  const MutexLock lock(mutex_);
  return (opened_[id] = std::move(device)).get();
}

CudaDevice* GpuSet::FindOpened(const std::string& name) {
  for (CudaDevice* device : opened()) {
    if (IsCalled(device->gpu(), name)) return device;
  }
  return nullptr;
}

std::vector<CudaDevice*> GpuSet::opened() {
  std::vector<CudaDevice*> devices;
  const MutexLock lock(mutex_);
  for (const auto& [id, device] : opened_) devices.push_back(device.get());
  return devices;
}

void GpuSet::Watch(Watcher watcher) {
  const MutexLock lock(mutex_);
  watcher_ = std::move(watcher);
}

void GpuSet::Report(DeviceId id, const absl::Status& health) {
  const MutexLock lock(mutex_);
  if (watcher_) watcher_(id, health);
}

void GpuSet::Stop() {
  for (CudaDevice* device : opened()) device->issuer().Stop();
}

}  // namespace ferry::server
