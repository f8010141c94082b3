// Starting, GPUs and contexts.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <sstream>
#include <vector>

#include <fstream>
#include "tests/gpu_sim/hooks.h"

namespace gpu_sim {
namespace {

// Like the rest of the simulator's state, never destroyed: threads use it while the process exits.
auto& gpus = *new std::vector<Gpu*>();
std::atomic<bool> started = false;
thread_local std::vector<Gpu*> contexts;

void FindGpus() {
  const int count = Setting("GPU_SIM_GPUS", 4);
  const auto add = [](int slot) {
    // Two generations, so that both ways of converting FP8 run.
    gpus.push_back(new Gpu{static_cast<int>(gpus.size()), slot, slot % 2 == 0 ? 90 : 80});
  };
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  for (int slot = 0; visible == nullptr && slot < count; ++slot) add(slot);
  std::istringstream list(visible == nullptr ? "" : visible);
  for (std::string name; std::getline(list, name, ',');) {
    // A UUID starts with the slot.
    const int slot = name.starts_with("GPU-") ? std::stoi(name.substr(4, 2), nullptr, 16)
                                              : std::atoi(name.c_str());
    if (slot < 0 || slot >= count) break;
    add(slot);
  }
  started = !gpus.empty();
}

CUresult CheckDevice(CUdevice device) {
  if (!started) return CUDA_ERROR_NOT_INITIALIZED;
  return GpuAt(device) == nullptr ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS;
}

int ComputeMode() { return Setting("GPU_SIM_COMPUTE_MODE", CU_COMPUTEMODE_DEFAULT); }

// Empty if there is no folder of faults.
std::string PathOf(const char* fault) {
  const char* folder = std::getenv("GPU_SIM_FAULTS");
  if (folder == nullptr) return "";
  return std::string(folder) + "/" + fault + "." + std::to_string(getpid());
}

}  // namespace

int Setting(const char* variable, int otherwise) {
  const char* value = std::getenv(variable);
  return value == nullptr ? otherwise : std::atoi(value);
}

bool IsTold(const char* fault) {
  const std::string path = PathOf(fault);
  if (path.empty()) return false;
  // The new name shows the test that this process has got here.
  return rename(path.c_str(), (path + ".met").c_str()) == 0 ||
         access((path + ".met").c_str(), F_OK) == 0;
}

std::mutex& counts_mutex = *new std::mutex();
auto& counts = *new std::map<std::string, size_t>();

void Count(const std::string& name, size_t amount) {
  const std::lock_guard lock(counts_mutex);
  counts[name] += amount;
  if (IsTold("tally")) std::ofstream(PathOf("tally") + ".met", std::ios::app) << name << '\n';
}

extern "C" size_t gpu_sim_count(const char* name) {
  const std::lock_guard lock(counts_mutex);
  return counts[name];
}

CUresult Refuse(CUresult result, const std::string& why) {
  std::fprintf(stderr, "gpu_sim: in %s: %s\n", program_invocation_short_name, why.c_str());
  return result;
}

Gpu* GpuAt(int ordinal) {
  return started && ordinal >= 0 && ordinal < std::ssize(gpus) ? gpus[ordinal] : nullptr;
}

Gpu* GpuInSlot(int slot) {
  const auto found = std::ranges::find(gpus, slot, &Gpu::slot);
  return found == gpus.end() ? nullptr : *found;
}

Gpu* CurrentGpu() { return contexts.empty() ? nullptr : contexts.back(); }

CUresult CheckContext() {
  if (CurrentGpu() != nullptr) return CurrentGpu()->failure;
  return Refuse(CUDA_ERROR_INVALID_CONTEXT, "the thread has no context");
}

extern "C" {

Hooks gpu_sim_hooks = {CurrentGpu, cuCtxSetCurrent, Enqueue, Reach, IsTold, Refuse};

CUresult cuInit(unsigned) {
  static std::once_flag once;
  std::call_once(once, FindGpus);
  return started ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int* version) {
  *version = Setting("GPU_SIM_DRIVER_VERSION", CUDA_VERSION);
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  // clang-format off
#define NAMED(error) case error: *name = #error; return CUDA_SUCCESS
  switch (error) {
    NAMED(CUDA_ERROR_ILLEGAL_ADDRESS);
    NAMED(CUDA_ERROR_INVALID_CONTEXT);
    NAMED(CUDA_ERROR_INVALID_HANDLE);
    NAMED(CUDA_ERROR_INVALID_VALUE);
    NAMED(CUDA_ERROR_MISALIGNED_ADDRESS);
    NAMED(CUDA_ERROR_OUT_OF_MEMORY);
    default: return CUDA_ERROR_INVALID_VALUE;
  }
  // clang-format on
}

CUresult cuDeviceGetCount(int* count) {
  SIM_TRY(CheckDevice(0));
  *count = static_cast<int>(gpus.size());
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) { return CheckDevice(*device = ordinal); }

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  std::snprintf(name, size, "Simulated GPU");
  return CheckDevice(device);
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  SIM_TRY(CheckDevice(device));
  std::memset(uuid->bytes, 0x51, sizeof(uuid->bytes));
  uuid->bytes[0] = static_cast<char>(GpuAt(device)->slot);
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  *bytes = kGpuMemory;
  return CheckDevice(device);
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  SIM_TRY(CheckDevice(device));
  const std::map<CUdevice_attribute, int> known = {
      {CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, ComputeMode()},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, GpuAt(device)->capability / 10},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, GpuAt(device)->capability % 10},
      {CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 1}};
  if (!known.contains(attribute)) return Refuse(CUDA_ERROR_NOT_SUPPORTED, "an unknown attribute");
  *value = known.at(attribute);
  return CUDA_SUCCESS;
}

// Slots 0 and 1 have a link. The others have none.
CUresult cuDeviceCanAccessPeer(int* linked, CUdevice device, CUdevice peer) {
  SIM_TRY(CheckDevice(device));
  SIM_TRY(CheckDevice(peer));
  *linked = static_cast<int>(GpuAt(device)->slot + GpuAt(peer)->slot == 1);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  SIM_TRY(CheckDevice(device));
  if (ComputeMode() == CU_COMPUTEMODE_PROHIBITED) return CUDA_ERROR_DEVICE_UNAVAILABLE;
  *context = GpuAt(device);
  (*context)->retained = true;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  if (context == nullptr || !context->retained) return CUDA_ERROR_INVALID_CONTEXT;
  contexts.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  if (context != nullptr) *context = contexts.back();
  contexts.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  cuCtxPopCurrent(nullptr);
  return context == nullptr ? CUDA_SUCCESS : cuCtxPushCurrent(context);
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = CurrentGpu();
  return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace gpu_sim
