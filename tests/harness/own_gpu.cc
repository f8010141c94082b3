#include "tests/harness/own_gpu.h"

#include <cuda.h>
#include <dlfcn.h>

#include <stdexcept>

namespace ferry {
namespace {

template <typename Function, typename... Arguments>
CUresult Call(const char* name, Arguments... arguments) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  const CUresult result = reinterpret_cast<Function*>(dlsym(library, name))(arguments...);
  if (result == CUDA_SUCCESS || result == CUDA_ERROR_NOT_READY) return result;
  throw std::runtime_error(std::string(name) + " gave " + std::to_string(result));
}

#define QUOTED(symbol) #symbol
#define CUDA(function, ...) Call<decltype(function)>(QUOTED(function), __VA_ARGS__)

void Select(int gpu) {
  CUcontext context = nullptr;
  CUDA(cuInit, 0);
  CUDA(cuDevicePrimaryCtxRetain, &context, gpu);
  CUDA(cuCtxSetCurrent, context);
}

CUdeviceptr AddressOf(const void* data) { return reinterpret_cast<CUdeviceptr>(data); }
CUstream StreamOf(void* handle) { return static_cast<CUstream>(handle); }

}  // namespace

OwnStream::OwnStream(int gpu) : gpu_(gpu) {
  Select(gpu_);
  CUstream stream = nullptr;
  CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  handle_ = stream;
}

OwnStream::~OwnStream() { CUDA(cuStreamDestroy, StreamOf(handle_)); }

Array OwnStream::Upload(const Bytes& bytes, const Shape& shape, DType dtype) const {
  Select(gpu_);
  CUdeviceptr address = 0;
  CUDA(cuMemAlloc, &address, bytes.size());
  void* const data = reinterpret_cast<void*>(address);
  Copy(data, bytes.data(), std::ssize(bytes));
  CUDA(cuStreamSynchronize, StreamOf(handle_));
  const std::shared_ptr<void> owner(data, [gpu = gpu_](void* dropped) {
    Select(gpu);
    CUDA(cuMemFree, AddressOf(dropped));
  });
  return {.data = data, .dtype = dtype, .shape = shape, .owner = owner, .gpu = gpu_};
}

void OwnStream::Fill(void* data, std::byte value, int64_t size) const {
  Select(gpu_);
  CUDA(cuMemsetD8Async, AddressOf(data), static_cast<uint8_t>(value), size, StreamOf(handle_));
}

void OwnStream::Copy(void* to, const void* from, int64_t size) const {
  Select(gpu_);
  CUDA(cuMemcpyAsync, AddressOf(to), AddressOf(from), size, StreamOf(handle_));
}

Bytes OwnStream::Read(const void* data, int64_t size) const {
  Bytes bytes(size);
  if (size > 0) Copy(bytes.data(), data, size);
  CUDA(cuStreamSynchronize, StreamOf(handle_));
  return bytes;
}

void OwnStream::Hold() {
  Select(gpu_);
  gate_ = std::make_unique<std::promise<void>>();
  const CUhostFn wait = [](void* gate) {
    std::unique_ptr<std::future<void>>(static_cast<std::future<void>*>(gate))
        ->wait_for(std::chrono::seconds(60));
  };
  CUDA(cuLaunchHostFunc, StreamOf(handle_), wait, new std::future(gate_->get_future()));
}

bool OwnStream::IsIdle() const {
  Select(gpu_);
  return CUDA(cuStreamQuery, StreamOf(handle_)) == CUDA_SUCCESS;
}

void OwnStream::Capture(const std::function<void()>& body) const {
  Select(gpu_);
  CUDA(cuStreamBeginCapture, StreamOf(handle_), CU_STREAM_CAPTURE_MODE_RELAXED);
  body();
  CUgraph graph = nullptr;
  CUDA(cuStreamEndCapture, StreamOf(handle_), &graph);
}

}  // namespace ferry
