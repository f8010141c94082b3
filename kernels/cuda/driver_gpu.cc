// A GPU's context, kernels and errors.
#include "kernels/cuda/driver_gpu.h"

#include "absl/strings/str_cat.h"

namespace ferry::cuda {
namespace {

// The errors after which cuda.h says that the process must restart, and uncorrectable ECC errors.
bool IsSticky(CUresult result) {
  const int code = result;
  return code == 214 || code == 226 || code == 700 || code == 702 || code == 710 ||
         (code >= 714 && code <= 719) || code == 721 || code == 810 || code == 911;
}

}  // namespace

absl::StatusOr<CUcontext> DriverGpu::Context() {
  const MutexLock lock(context_mutex_);
  if (context_ == nullptr) {
    CUcontext retained = nullptr;
    FERRY_RETURN_IF_ERROR(
        Check("cuDevicePrimaryCtxRetain", api_.cuDevicePrimaryCtxRetain(&retained, device_)));
    context_ = retained;
  }
  return context_;
}

absl::Status DriverGpu::Call(const char* function, Invocation invoke) {
  FERRY_RETURN_IF_ERROR(failure());
  FERRY_ASSIGN_OR_RETURN(CUcontext context, Context());
  FERRY_RETURN_IF_ERROR(Check("cuCtxPushCurrent", api_.cuCtxPushCurrent(context)));
  const CUresult result = invoke(api_);
  api_.cuCtxPopCurrent(&context);
  return Check(function, result);
}

absl::StatusOr<bool> DriverGpu::Query(const char* function, Invocation invoke) {
  bool ready = false;
  FERRY_RETURN_IF_ERROR(Call(function, [&](const Api& api) {
    const CUresult result = invoke(api);
    ready = result == CUDA_SUCCESS;
    return result == CUDA_ERROR_NOT_READY ? CUDA_SUCCESS : result;
  }));
  return ready;
}

void DriverGpu::Release(absl::FunctionRef<void(const Api&)> release) {
  absl::StatusOr<CUcontext> context = Context();
  if (!context.ok() || api_.cuCtxPushCurrent(*context) != CUDA_SUCCESS) return;
  release(api_);
  api_.cuCtxPopCurrent(&*context);
}

absl::Status DriverGpu::Check(const char* function, CUresult result) {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  const std::string cause = absl::StrCat(api_.NameOf(result), " in ", function);
  if (IsSticky(result)) {
    Fail(cause);
    return failure();
  }
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    return WithReason(
        absl::ResourceExhaustedError(absl::StrCat(info_.device, " is out of memory (", cause,
                                                  "); free some, in any process that uses it")),
        Reason::kGpuFull);
  }
  return absl::UnavailableError(absl::StrCat(info_.device, ": ", cause, "; run ferry doctor"));
}

absl::Status DriverGpu::MakeCurrent() {
  FERRY_ASSIGN_OR_RETURN(const CUcontext context, Context());
  return Check("cuCtxSetCurrent", api_.cuCtxSetCurrent(context));
}

absl::StatusOr<CUfunction> DriverGpu::FindKernel(const KernelName& kernel) {
  const MutexLock lock(modules_mutex_);
  CUmodule module = modules_[kernel.image];
  if (module == nullptr) {
    FERRY_RETURN_IF_ERROR(FERRY_CUDA(*this, cuModuleLoadData, &module, kernel.image));
    modules_[kernel.image] = module;
  }
  CUfunction function = nullptr;
  FERRY_RETURN_IF_ERROR(
      FERRY_CUDA(*this, cuModuleGetFunction, &function, module, kernel.name.c_str()));
  return function;
}

absl::Status DriverGpu::Synchronize() { return FERRY_CUDA(*this, cuCtxSynchronize); }

absl::Status DriverGpu::failure() const {
  const MutexLock lock(failure_mutex_);
  return failure_;
}

void DriverGpu::Fail(absl::string_view cause) {
  const MutexLock lock(failure_mutex_);
  if (!failure_.ok()) return;
  failure_ = absl::UnavailableError(
      absl::StrFormat("%s has failed in %s (%s); restart that process to use the GPU again",
                      info_.device, program_invocation_short_name, cause));
  if (on_failure_) on_failure_(failure_);
}

void DriverGpu::OnFailure(std::function<void(const absl::Status&)> callback) {
  const MutexLock lock(failure_mutex_);
  on_failure_ = std::move(callback);
}

}  // namespace ferry::cuda
