// Memory and copies. A device address is a range that the host cannot touch. The bytes are in a
// memfd, which is mapped elsewhere.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "tests/gpu_sim/sim.h"

namespace gpu_sim {
namespace {

constexpr size_t kGranularity = size_t{2} << 20;
constexpr int kGarbage = 0xCD;

// What a CUmemGenericAllocationHandle points to. After the bytes, its file has the GPU's slot.
struct Allocation {
  ~Allocation() {
    munmap(bytes, size);
    close(fd);
    if (created_here) gpu->allocated -= size;
  }

  Gpu* gpu;
  int fd;
  size_t size;
  bool exportable;
  bool created_here;
  void* bytes = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
};
using Handle = std::shared_ptr<Allocation>;

struct Mapping {
  size_t size = 0;
  Handle allocation;  // Null while it is only reserved.
  std::set<const Gpu*> users;
};

std::mutex& mutex = *new std::mutex();
auto& mappings = *new std::map<CUdeviceptr, Mapping>();
auto& pinned = *new std::map<CUdeviceptr, Region>();
auto& read_only = *new std::set<CUdeviceptr>();  // Of those.

template <typename Map>
auto* Below(Map& map, CUdeviceptr address) {
  auto after = map.upper_bound(address);
  return after == map.begin() ? nullptr : &*--after;
}

bool IsOnDevice(CUdeviceptr address) {
  const std::lock_guard lock(mutex);
  const auto* found = Below(mappings, address);
  return found != nullptr && address < found->first + found->second.size;
}

std::shared_ptr<std::byte> Within(const Region& region, CUdeviceptr address, size_t size) {
  if (!region.Covers(address, size)) return nullptr;
  return {region.bytes, region.bytes.get() + (address - region.begin)};
}

std::shared_ptr<std::byte> ReachPinned(CUdeviceptr address, size_t size) {
  const std::lock_guard lock(mutex);
  const auto* found = Below(pinned, address);
  return found == nullptr ? nullptr : Within(found->second, address, size);
}

CUresult Create(Gpu& gpu, size_t size, bool exportable, Handle& handle) {
  if (IsTold("out-of-memory")) return CUDA_ERROR_OUT_OF_MEMORY;
  if ((gpu.allocated += size) > kGpuMemory) {
    gpu.allocated -= size;
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  const int fd = memfd_create("gpu-sim-memory", MFD_CLOEXEC);
  if (pwrite(fd, &gpu.slot, sizeof(gpu.slot), static_cast<off_t>(size)) < 0) {
    return Refuse(CUDA_ERROR_OPERATING_SYSTEM, std::strerror(errno));
  }
  handle = Handle(new Allocation{&gpu, fd, size, exportable, /*created_here=*/true});
  std::memset(handle->bytes, kGarbage, std::min(size, 4 * kGranularity));
  return CUDA_SUCCESS;
}

CUdeviceptr Reserve(size_t size) {
  // With a gap, so that an overrun never lands in a neighbour.
  const auto address = reinterpret_cast<CUdeviceptr>(
      mmap(nullptr, size + kGranularity, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  const std::lock_guard lock(mutex);
  mappings[address] = {size};
  return address;
}

// The mapping that is exactly this range, or null. It needs the lock.
Mapping* Exactly(CUdeviceptr address, size_t size) {
  const auto found = mappings.find(address);
  return found != mappings.end() && found->second.size == size ? &found->second : nullptr;
}

// One end of a copy. It is looked up again when the copy runs, by when it may have been freed.
struct End {
  std::shared_ptr<std::byte> Find(size_t size) const {
    if (on_device) return Reach(*gpu, address, size);
    return held != nullptr ? held : ReachPinned(address, size);
  }

  const Gpu* gpu;
  CUdeviceptr address;
  bool on_device = IsOnDevice(address);
  std::shared_ptr<std::byte> held;  // For pageable memory.
};

// All but the last of `count` rows are followed by a gap.
struct Rows {
  size_t Span(size_t stride) const { return (count - 1) * stride + bytes; }

  size_t bytes;
  size_t count = 1;
  size_t to_stride = 0;
  size_t from_stride = 0;
};

CUresult Copy(End to, End from, Rows rows, CUstream stream) {
  SIM_TRY(CheckContext());
  const size_t to_size = rows.Span(rows.to_stride), from_size = rows.Span(rows.from_stride);
  const auto is_pageable = [](const End& end) { return !end.on_device && !end.Find(1); };
  Count(is_pageable(from) || is_pageable(to) ? "pageable_copies" : "copies");
  Count("copied_bytes", rows.bytes * rows.count);
  if (const std::lock_guard lock(mutex); !to.on_device && !pinned.empty()) {
    const auto* found = Below(pinned, to.address);
    if (found != nullptr && found->second.Covers(to.address, 1) &&
        read_only.contains(found->first)) {
      return Refuse(CUDA_ERROR_INVALID_VALUE, "a copy writes memory that is registered read-only");
    }
  }
  // As in the real driver, a pageable source is read now, and a pageable destination waited for.
  if (is_pageable(from)) {
    const auto* first = reinterpret_cast<const std::byte*>(from.address);
    const auto copy = std::make_shared<std::vector<std::byte>>(first, first + from_size);
    from.held = {copy, copy->data()};
  }
  if (is_pageable(to)) to.held = {reinterpret_cast<std::byte*>(to.address), [](std::byte*) {}};
  if (!to.Find(to_size) || !from.Find(from_size)) {
    return Refuse(CUDA_ERROR_INVALID_VALUE, "a copy leaves its memory, or lacks access to it");
  }
  SIM_TRY(Enqueue(stream, [=] {
    const auto destination = to.Find(to_size), source = from.Find(from_size);
    if (!destination || !source)
      return Refuse(CUDA_ERROR_ILLEGAL_ADDRESS, "a copy's memory has gone");
    for (size_t row = 0; row < rows.count; ++row) {
      std::memcpy(destination.get() + row * rows.to_stride, source.get() + row * rows.from_stride,
                  rows.bytes);
    }
    return CUDA_SUCCESS;
  }));
  return to.held != nullptr ? cuStreamSynchronize(stream) : CUDA_SUCCESS;
}

}  // namespace

Region RegionAt(const Gpu& gpu, CUdeviceptr address) {
  const std::lock_guard lock(mutex);
  const auto* found = Below(mappings, address);
  if (found == nullptr || !found->second.users.contains(&gpu)) return {};
  const auto& [begin, mapping] = *found;
  return {begin,
          begin + mapping.size,
          {mapping.allocation, static_cast<std::byte*>(mapping.allocation->bytes)}};
}

std::shared_ptr<std::byte> Reach(const Gpu& gpu, CUdeviceptr address, size_t size) {
  return Within(RegionAt(gpu, address), address, size);
}

extern "C" {

CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  *size = kGranularity;
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* properties, unsigned long long) {
  Gpu* const gpu = GpuAt(properties->location.id);
  if (gpu == nullptr || size == 0 || size % kGranularity != 0 ||
      properties->type != CU_MEM_ALLOCATION_TYPE_PINNED ||
      properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE) {
    return Refuse(CUDA_ERROR_INVALID_VALUE, "cuMemCreate has a bad size or bad properties");
  }
  SIM_TRY(gpu->failure);
  Handle created;
  SIM_TRY(Create(*gpu, size,
                 properties->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                 created));
  *handle = reinterpret_cast<CUmemGenericAllocationHandle>(new Handle(created));
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  delete reinterpret_cast<Handle*>(handle);
  return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void* fd, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long) {
  const Allocation& allocation = **reinterpret_cast<Handle*>(handle);
  if (!allocation.exportable || type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) {
    return Refuse(CUDA_ERROR_INVALID_VALUE, "the memory was not made to be exported so");
  }
  *static_cast<int*>(fd) = dup(allocation.fd);
  return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* os_handle,
                                        CUmemAllocationHandleType) {
  const auto fd = static_cast<int>(reinterpret_cast<intptr_t>(os_handle));
  struct stat file = {};
  int slot = -1;
  if (fstat(fd, &file) != 0 || file.st_size % kGranularity != sizeof(slot) ||
      pread(fd, &slot, sizeof(slot), file.st_size - off_t{sizeof(slot)}) < 0 ||
      GpuInSlot(slot) == nullptr) {
    return Refuse(CUDA_ERROR_INVALID_VALUE, "the descriptor is not of a GPU that is visible");
  }
  *handle = reinterpret_cast<CUmemGenericAllocationHandle>(new Handle(new Allocation{
      GpuInSlot(slot), fcntl(fd, F_DUPFD_CLOEXEC, 0), file.st_size - sizeof(slot), true, false}));
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t, CUdeviceptr,
                             unsigned long long) {
  if (size == 0 || size % kGranularity != 0) return CUDA_ERROR_INVALID_VALUE;
  *address = Reserve(size);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  const std::lock_guard lock(mutex);
  const Mapping* mapping = Exactly(address, size);
  if (mapping == nullptr || mapping->allocation != nullptr) {
    return Refuse(CUDA_ERROR_INVALID_VALUE, "the range is not reserved, or is still mapped");
  }
  mappings.erase(address);
  munmap(reinterpret_cast<void*>(address), size + kGranularity);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long) {
  const Handle& allocation = *reinterpret_cast<Handle*>(handle);
  const std::lock_guard lock(mutex);
  Mapping* mapping = Exactly(address, size);
  if (mapping == nullptr || mapping->allocation || offset != 0 || size != allocation->size) {
    return Refuse(CUDA_ERROR_INVALID_VALUE, "cuMemMap needs all of a free range and an allocation");
  }
  mapping->allocation = allocation;
  return CUDA_SUCCESS;
}

// It waits for no stream.
CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  const std::lock_guard lock(mutex);
  Mapping* mapping = Exactly(address, size);
  if (mapping == nullptr) return Refuse(CUDA_ERROR_INVALID_VALUE, "the range is not mapped");
  *mapping = {size};
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc* access,
                        size_t count) {
  const std::lock_guard lock(mutex);
  Mapping* mapping = Exactly(address, size);
  if (mapping == nullptr || !mapping->allocation || count != 1) return CUDA_ERROR_INVALID_VALUE;
  const int owner = mapping->allocation->gpu->ordinal;
  int linked = 0;
  SIM_TRY(cuDeviceCanAccessPeer(&linked, access->location.id, owner));
  if (linked == 0 && access->location.id != owner) {
    return Refuse(CUDA_ERROR_INVALID_DEVICE, "that GPU has no link to the memory's");
  }
  mapping->users.insert(GpuAt(access->location.id));
  return CUDA_SUCCESS;
}

// For tests' own tensors. Their bounds are exact.
CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  SIM_TRY(CheckContext());
  if (size == 0) return CUDA_ERROR_INVALID_VALUE;
  Handle created;
  SIM_TRY(Create(*CurrentGpu(), size, /*exportable=*/false, created));
  *address = Reserve(size);
  const std::lock_guard lock(mutex);
  mappings[*address] = {size, created, {CurrentGpu()}};
  return CUDA_SUCCESS;
}

// Like PyTorch's allocator, and unlike the real function, it waits for no stream.
CUresult cuMemFree(CUdeviceptr address) {
  const size_t size = RegionAt(*CurrentGpu(), address).end - address;
  SIM_TRY(cuMemUnmap(address, size));
  return cuMemAddressFree(address, size);
}

CUresult cuMemHostAlloc(void** data, size_t size, unsigned) {
  SIM_TRY(CheckContext());
  const auto bytes = std::make_shared<std::vector<std::byte>>(size, std::byte{kGarbage});
  *data = bytes->data();
  const auto address = reinterpret_cast<CUdeviceptr>(*data);
  const std::lock_guard lock(mutex);
  pinned[address] = {address, address + size, {bytes, bytes->data()}};
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* data) {
  const std::lock_guard lock(mutex);
  return pinned.erase(reinterpret_cast<CUdeviceptr>(data)) > 0 ? CUDA_SUCCESS
                                                               : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemHostRegister(void* data, size_t size, unsigned flags) {
  SIM_TRY(CheckContext());
  if (IsTold("no-registration")) return CUDA_ERROR_NOT_SUPPORTED;
  // The real driver pins the pages, for writing unless it is told otherwise.
  const bool is_read_only = (flags & CU_MEMHOSTREGISTER_READ_ONLY) != 0;
  if (madvise(data, size, is_read_only ? MADV_POPULATE_READ : MADV_POPULATE_WRITE) != 0) {
    return Refuse(CUDA_ERROR_INVALID_VALUE, "the pages cannot be pinned for that access");
  }
  Count("registrations");
  const auto address = reinterpret_cast<CUdeviceptr>(data);
  const std::lock_guard lock(mutex);
  const Region region = {address, address + size, {static_cast<std::byte*>(data), [](auto*) {}}};
  if (!pinned.emplace(address, region).second) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  if (is_read_only) read_only.insert(address);
  return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void* data) {
  Count("unregistrations");
  const std::lock_guard lock(mutex);
  read_only.erase(reinterpret_cast<CUdeviceptr>(data));
  return pinned.erase(reinterpret_cast<CUdeviceptr>(data)) > 0
             ? CUDA_SUCCESS
             : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* copy, CUstream stream) {
  const auto fits = [&](size_t pitch) { return pitch >= copy->WidthInBytes && pitch <= INT32_MAX; };
  if (copy->srcMemoryType != CU_MEMORYTYPE_HOST || copy->dstMemoryType != CU_MEMORYTYPE_DEVICE ||
      !fits(copy->srcPitch) || !fits(copy->dstPitch) || copy->Height == 0) {
    return Refuse(CUDA_ERROR_INVALID_VALUE, "a copy of rows is no upload, or has a bad pitch");
  }
  return Copy({CurrentGpu(), copy->dstDevice},
              {CurrentGpu(), reinterpret_cast<CUdeviceptr>(copy->srcHost)},
              {copy->WidthInBytes, copy->Height, copy->dstPitch, copy->srcPitch}, stream);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return Copy({CurrentGpu(), to}, {CurrentGpu(), from}, {size}, stream);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                           CUcontext from_context, size_t size, CUstream stream) {
  Count("peer_copies");
  return Copy({to_context, to, true}, {from_context, from, true}, {size}, stream);
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t size, CUstream stream) {
  SIM_TRY(CheckContext());
  const Gpu* gpu = CurrentGpu();
  if (!Reach(*gpu, address, size)) return Refuse(CUDA_ERROR_INVALID_VALUE, "a memset overruns");
  return Enqueue(stream, [=] {
    const auto bytes = Reach(*gpu, address, size);
    if (!bytes) return Refuse(CUDA_ERROR_ILLEGAL_ADDRESS, "a memset's memory has gone");
    // Dropping whole pages clears them too, and spares a test of a huge tensor the memory.
    if (value != 0 || size % kGranularity != 0 || madvise(bytes.get(), size, MADV_REMOVE) != 0) {
      std::memset(bytes.get(), value, size);
    }
    return CUDA_SUCCESS;
  });
}

}  // extern "C"
}  // namespace gpu_sim
