// What the parts of the simulated libcuda.so.1 share. README.md says how it behaves.
#pragma once

#include <cuda.h>

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

// A GPU, which is also its primary context.
struct CUctx_st {
  int ordinal = 0;
  int slot = 0;  // Its place in the machine, whatever CUDA_VISIBLE_DEVICES says.
  int capability = 0;
  std::atomic<bool> retained = false;
  std::atomic<CUresult> failure = CUDA_SUCCESS;
  std::atomic<size_t> allocated = 0;
};

namespace gpu_sim {

// For a handle that outlives its destruction, so that a later use is noticed. It is then no leak.
template <typename T>
T* KeepForEver(T* handle) {
  static auto* const kept = new std::pair<std::mutex, std::vector<T*>>();
  const std::lock_guard lock(kept->first);
  return kept->second.emplace_back(handle);
}

using Gpu = CUctx_st;

inline constexpr size_t kGpuMemory = size_t{16} << 30;

int Setting(const char* variable, int otherwise);

// Whether a test has asked this process for the fault.
bool IsTold(const char* fault);

// Adds to a count of this process, which a test reads with gpu_sim_count(name).
void Count(const std::string& name, size_t amount = 1);

// Says why on standard error, and returns `result`.
CUresult Refuse(CUresult result, const std::string& why);

// Null if there is none.
Gpu* GpuAt(int ordinal);
Gpu* GpuInSlot(int slot);
Gpu* CurrentGpu();

// An error unless the thread has a context, and that still works.
CUresult CheckContext();

// Device memory, and where the simulator keeps its bytes.
struct Region {
  bool Covers(CUdeviceptr address, size_t size) const {
    return address >= begin && address + size <= end;
  }

  CUdeviceptr begin = 0;
  CUdeviceptr end = 0;
  std::shared_ptr<std::byte> bytes;
};

// Empty unless the address is mapped, and the GPU has been given access.
Region RegionAt(const Gpu& gpu, CUdeviceptr address);

// Null unless one region has all of it.
std::shared_ptr<std::byte> Reach(const Gpu& gpu, CUdeviceptr address, size_t size);

// Runs `work` in the stream's order, and late. An error of its own is sticky.
using Work = std::function<CUresult()>;
CUresult Enqueue(CUstream stream, Work work);

}  // namespace gpu_sim

#define SIM_TRY(expression) \
  if (const CUresult result = (expression); result != CUDA_SUCCESS) return result
