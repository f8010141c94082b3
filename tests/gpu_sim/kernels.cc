// The product's kernels, compiled for the host, and run thread by thread with every access checked.
// There is no __syncthreads and no shuffle, since no kernel has one: those would need fibers.
#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <mutex>
#include <string_view>

#include "tests/gpu_sim/sim.h"

namespace gpu_sim {
namespace {

struct Fault {
  CUresult result;
  std::string why;
};

// One kernel runs at a time in a process.
std::mutex& running = *new std::mutex();
const Gpu* running_on = nullptr;
auto& recent_regions = *new std::array<Region, 3>();

[[gnu::noinline]] const Region& FindRegion(CUdeviceptr address, size_t size) {
  static size_t turn = 0;
  Region& region = recent_regions[turn++ % recent_regions.size()];
  region = RegionAt(*running_on, address);
  if (region.Covers(address, size)) return region;
  throw Fault{CUDA_ERROR_ILLEGAL_ADDRESS, "leaves its memory"};
}

[[gnu::noinline]] std::byte* Access(const std::byte* pointer, size_t size) {
  const auto address = reinterpret_cast<CUdeviceptr>(pointer);
  if ((address & (size - 1)) != 0) throw Fault{CUDA_ERROR_MISALIGNED_ADDRESS, "is misaligned"};
  const auto recent = std::ranges::find_if(
      recent_regions, [&](const Region& region) { return region.Covers(address, size); });
  const Region& region = recent == recent_regions.end() ? FindRegion(address, size) : *recent;
  return region.bytes.get() + (address - region.begin);
}

// Takes a launch's parameter, and gives the code of one thread.
using Binder = std::function<std::function<void()>(const void* parameter)>;

std::map<std::string, Binder>& Kernels() {
  static auto& kernels = *new std::map<std::string, Binder>();
  return kernels;
}

template <typename Arguments>
bool Register(const char* name, void (*kernel)(const Arguments&)) {
  Kernels()[name] = [kernel](const void* parameter) {
    return [kernel, arguments = *static_cast<const Arguments*>(parameter)] { kernel(arguments); };
  };
  return true;
}

}  // namespace
}  // namespace gpu_sim

// What kernels/cuda/device.cuh leaves to a host compiler.
#define FERRY_DEVICE inline
#define FERRY_UNROLL
#define FERRY_KERNEL(name, Arguments)                               \
  void name(const Arguments& arguments);                            \
  const bool name##_is_registered = gpu_sim::Register(#name, name); \
  void name(const Arguments& arguments)

namespace ferry::cuda {

struct {
  unsigned x;
} blockIdx, threadIdx;

template <typename T>
T Load(const std::byte* address) {
  T value;
  std::memcpy(&value, gpu_sim::Access(address, sizeof(T)), sizeof(T));
  return value;
}

template <typename T>
void Store(std::byte* address, T value) {
  std::memcpy(gpu_sim::Access(address, sizeof(T)), &value, sizeof(T));
}

inline void AtomicMax(std::byte* address, uint32_t value) {
  Store(address, std::max(Load<uint32_t>(address), value));
}

// NVIDIA's header has host code for those instructions.
inline bool HasFp8Instructions() { return gpu_sim::running_on->capability >= 89; }

}  // namespace ferry::cuda

#include "kernels/cast/cast.cu"
#include "kernels/copy/strided_copy.cu"
#include "kernels/fp8/fp8.cu"
#include "kernels/fp8/scaled_fp8.cu"
#include "kernels/intervals/intervals.cu"

struct CUmod_st {
  gpu_sim::Gpu* gpu;
  std::string_view image;
  std::map<std::string, CUfunction> functions;
};

struct CUfunc_st {
  gpu_sim::Gpu* gpu;
  std::string name;
};

namespace gpu_sim {
namespace {

CUresult RunGrid(const CUfunc_st& function, unsigned blocks, unsigned threads,
                 const std::function<void()>& run_thread) {
  using ferry::cuda::blockIdx, ferry::cuda::threadIdx;
  if (IsTold("kernel-fault")) return CUDA_ERROR_ILLEGAL_ADDRESS;
  const std::lock_guard lock(running);
  running_on = function.gpu;
  CUresult result = CUDA_SUCCESS;
  try {
    // Backwards, so that a thread that writes past its share spoils what its neighbour wrote.
    for (blockIdx.x = blocks; blockIdx.x-- > 0;) {
      for (threadIdx.x = threads; threadIdx.x-- > 0;) run_thread();
    }
  } catch (const Fault& fault) {
    result = Refuse(fault.result, "an access in block " + std::to_string(blockIdx.x) + ", thread " +
                                      std::to_string(threadIdx.x) + " of " + function.name + " " +
                                      fault.why);
  }
  recent_regions = {};
  return result;
}

}  // namespace

extern "C" {

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  SIM_TRY(CheckContext());
  struct {
    uint32_t magic;
    uint16_t version;
    uint16_t size;
    uint64_t payload_size;
  } header = {};
  std::memcpy(&header, image, sizeof(header));
  if (header.magic != 0xBA55ED50) return Refuse(CUDA_ERROR_INVALID_IMAGE, "it is no fatbin");
  *module = new CUmod_st{CurrentGpu(),
                         {static_cast<const char*>(image), header.size + header.payload_size}};
  return CUDA_SUCCESS;
}

// The kernel must also be in the image that nvcc made.
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  static std::mutex& mutex = *new std::mutex();
  const std::lock_guard lock(mutex);
  CUfunction& found = module->functions[name];
  if (found == nullptr) {
    const std::string section = ".text." + std::string(name) + '\0';
    if (!Kernels().contains(name) || module->image.find(section) == std::string_view::npos) {
      return Refuse(CUDA_ERROR_NOT_FOUND, std::string("the module has no kernel ") + name);
    }
    found = new CUfunc_st{module->gpu, name};
  }
  *function = found;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                        unsigned threads, unsigned threads_y, unsigned threads_z,
                        unsigned shared_bytes, CUstream stream, void** parameters, void**) {
  Count("launches");
  SIM_TRY(CheckContext());
  if (function->gpu != CurrentGpu()) {
    return Refuse(CUDA_ERROR_INVALID_HANDLE, "the kernel is of another context");
  }
  if (blocks == 0 || blocks > INT32_MAX || threads == 0 || threads > ferry::cuda::kBlockThreads ||
      blocks_y * blocks_z * threads_y * threads_z != 1 || shared_bytes != 0) {
    return Refuse(CUDA_ERROR_INVALID_VALUE, "the grid is empty, too large, or not a line");
  }
  return Enqueue(stream, [=, run_thread = Kernels().at(function->name)(parameters[0])] {
    return RunGrid(*function, blocks, threads, run_thread);
  });
}

}  // extern "C"
}  // namespace gpu_sim
