// A GPU's memory. It comes from the virtual memory API, whose descriptors need no ptrace rights.
#include <fcntl.h>

#include "kernels/cuda/driver_gpu.h"

namespace ferry::cuda {
namespace {

constexpr CUmemAllocationHandleType kDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

CUmemLocation LocationOf(const Gpu& gpu) {
  CUmemLocation location = {};
  location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  location.id = gpu.info().ordinal;
  return location;
}

CUmemAllocationProp PropertiesOn(const Gpu& gpu) {
  CUmemAllocationProp properties = {};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = kDescriptor;
  properties.location = LocationOf(gpu);
  return properties;
}

class DriverMemory : public Memory {
 public:
  // Takes the handle, even if it fails.
  static absl::StatusOr<std::unique_ptr<Memory>> Map(DriverGpu& gpu,
                                                     CUmemGenericAllocationHandle handle,
                                                     int64_t size) {
    auto memory = std::make_unique<DriverMemory>(gpu, handle, size);
    FERRY_RETURN_IF_ERROR(FERRY_CUDA(gpu, cuMemAddressReserve, &memory->address_, size, 0, 0, 0));
    FERRY_RETURN_IF_ERROR(FERRY_CUDA(gpu, cuMemMap, memory->address_, size, 0, handle, 0));
    memory->mapped_ = true;
    FERRY_RETURN_IF_ERROR(memory->GrantAccess(gpu));
    return memory;
  }

  DriverMemory(DriverGpu& gpu, CUmemGenericAllocationHandle handle, int64_t size)
      : gpu_(gpu), handle_(handle), size_(size) {}

  ~DriverMemory() override {
    gpu_.Release([this](const Api& api) {
      if (mapped_) api.cuMemUnmap(address_, size_);
      if (address_ != 0) api.cuMemAddressFree(address_, size_);
      api.cuMemRelease(handle_);
    });
  }

  std::byte* data() const override { return reinterpret_cast<std::byte*>(address_); }

  absl::StatusOr<UniqueFd> Export() const override {
    int fd = -1;
    FERRY_RETURN_IF_ERROR(
        FERRY_CUDA(gpu_, cuMemExportToShareableHandle, &fd, handle_, kDescriptor, 0));
    fcntl(fd, F_SETFD, FD_CLOEXEC);
    return UniqueFd(fd);
  }

  absl::Status ShareWith(Gpu& peer) override {
    int linked = 0;
    FERRY_RETURN_IF_ERROR(FERRY_CUDA(gpu_, cuDeviceCanAccessPeer, &linked,
                                     static_cast<DriverGpu&>(peer).device(), gpu_.device()));
    return linked != 0 ? GrantAccess(peer) : absl::OkStatus();
  }

 private:
  absl::Status GrantAccess(const Gpu& user) {
    const CUmemAccessDesc access = {LocationOf(user), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return FERRY_CUDA(gpu_, cuMemSetAccess, address_, size_, &access, 1);
  }

  DriverGpu& gpu_;
  const CUmemGenericAllocationHandle handle_;
  const size_t size_;
  CUdeviceptr address_ = 0;
  bool mapped_ = false;
};

}  // namespace

absl::StatusOr<int64_t> DriverGpu::Granularity() {
  const CUmemAllocationProp properties = PropertiesOn(*this);
  size_t size = 0;
  FERRY_RETURN_IF_ERROR(FERRY_CUDA(*this, cuMemGetAllocationGranularity, &size, &properties,
                                   CU_MEM_ALLOC_GRANULARITY_RECOMMENDED));
  return static_cast<int64_t>(size);
}

absl::StatusOr<std::unique_ptr<Memory>> DriverGpu::Allocate(int64_t size) {
  const CUmemAllocationProp properties = PropertiesOn(*this);
  CUmemGenericAllocationHandle handle = 0;
  FERRY_RETURN_IF_ERROR(FERRY_CUDA(*this, cuMemCreate, &handle, size, &properties, 0));
  return DriverMemory::Map(*this, handle, size);
}

absl::StatusOr<std::unique_ptr<Memory>> DriverGpu::Import(int fd, int64_t size) {
  CUmemGenericAllocationHandle handle = 0;
  FERRY_RETURN_IF_ERROR(FERRY_CUDA(*this, cuMemImportFromShareableHandle, &handle,
                                   reinterpret_cast<void*>(intptr_t{fd}), kDescriptor));
  return DriverMemory::Map(*this, handle, size);
}

absl::StatusOr<std::shared_ptr<std::byte>> DriverGpu::AllocatePinned(int64_t size) {
  void* data = nullptr;
  FERRY_RETURN_IF_ERROR(FERRY_CUDA(*this, cuMemHostAlloc, &data, size, 0));
  return std::shared_ptr<std::byte>(static_cast<std::byte*>(data), [this](std::byte* pinned) {
    Release([&](const Api& api) { api.cuMemFreeHost(pinned); });
  });
}

absl::StatusOr<std::shared_ptr<void>> DriverGpu::Register(std::byte* data, int64_t size,
                                                          bool is_read_only) {
  const unsigned flags =
      CU_MEMHOSTREGISTER_PORTABLE | (is_read_only ? CU_MEMHOSTREGISTER_READ_ONLY : 0);
  FERRY_RETURN_IF_ERROR(FERRY_CUDA(*this, cuMemHostRegister, data, size, flags));
  return std::shared_ptr<void>(data, [this](void* registered) {
    Release([&](const Api& api) { api.cuMemHostUnregister(registered); });
  });
}

}  // namespace ferry::cuda
