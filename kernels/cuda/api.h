// Internal: the driver's functions that we call.
#pragma once

#include <cuda.h>

#include <string>

#include "core/status.h"

#define FERRY_CUDA_FUNCTIONS(FUNCTION)     \
  FUNCTION(cuCtxPopCurrent)                \
  FUNCTION(cuCtxPushCurrent)               \
  FUNCTION(cuCtxSetCurrent)                \
  FUNCTION(cuCtxSynchronize)               \
  FUNCTION(cuDeviceCanAccessPeer)          \
  FUNCTION(cuDeviceGet)                    \
  FUNCTION(cuDeviceGetAttribute)           \
  FUNCTION(cuDeviceGetCount)               \
  FUNCTION(cuDeviceGetName)                \
  FUNCTION(cuDeviceGetUuid)                \
  FUNCTION(cuDevicePrimaryCtxRetain)       \
  FUNCTION(cuDeviceTotalMem)               \
  FUNCTION(cuDriverGetVersion)             \
  FUNCTION(cuEventCreate)                  \
  FUNCTION(cuEventDestroy)                 \
  FUNCTION(cuEventQuery)                   \
  FUNCTION(cuEventRecord)                  \
  FUNCTION(cuGetErrorName)                 \
  FUNCTION(cuInit)                         \
  FUNCTION(cuIpcGetEventHandle)            \
  FUNCTION(cuIpcOpenEventHandle)           \
  FUNCTION(cuLaunchKernel)                 \
  FUNCTION(cuMemAddressFree)               \
  FUNCTION(cuMemAddressReserve)            \
  FUNCTION(cuMemCreate)                    \
  FUNCTION(cuMemExportToShareableHandle)   \
  FUNCTION(cuMemFreeHost)                  \
  FUNCTION(cuMemGetAllocationGranularity)  \
  FUNCTION(cuMemHostAlloc)                 \
  FUNCTION(cuMemHostRegister)              \
  FUNCTION(cuMemHostUnregister)            \
  FUNCTION(cuMemImportFromShareableHandle) \
  FUNCTION(cuMemMap)                       \
  FUNCTION(cuMemRelease)                   \
  FUNCTION(cuMemSetAccess)                 \
  FUNCTION(cuMemUnmap)                     \
  FUNCTION(cuMemcpy2DAsync)                \
  FUNCTION(cuMemcpyAsync)                  \
  FUNCTION(cuMemcpyPeerAsync)              \
  FUNCTION(cuMemsetD8Async)                \
  FUNCTION(cuModuleGetFunction)            \
  FUNCTION(cuModuleLoadData)               \
  FUNCTION(cuStreamCreate)                 \
  FUNCTION(cuStreamDestroy)                \
  FUNCTION(cuStreamIsCapturing)            \
  FUNCTION(cuStreamQuery)                  \
  FUNCTION(cuStreamSynchronize)            \
  FUNCTION(cuStreamWaitEvent)

namespace ferry::cuda {

struct Api {
  static absl::StatusOr<Api> Open();

  // As in "CUDA_ERROR_OUT_OF_MEMORY".
  std::string NameOf(CUresult result) const;

  // cuda.h turns some names into those of newer versions, here as everywhere.
#define FERRY_DECLARE(function) decltype(&::function) function = nullptr;
  FERRY_CUDA_FUNCTIONS(FERRY_DECLARE)
#undef FERRY_DECLARE
};

}  // namespace ferry::cuda
