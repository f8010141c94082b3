#include "client/cpp/internal/staging/local_op.h"

#include <algorithm>

#include "core/os/parallel.h"
#include "kernels/cast/cast.h"
#include "kernels/cast/cuda_cast.h"
#include "kernels/copy/cuda_copy.h"
#include "kernels/fp8/cuda_fp8.h"
#include "kernels/fp8/scaled_fp8.h"

namespace ferry::internal {

absl::StatusOr<std::unique_ptr<LocalOp>> LocalOp::Start(Stager& stager,
                                                        std::initializer_list<Argument> arguments) {
  if (stager.connection()->mapper() == nullptr) return nullptr;
  std::vector<Entry> entries;
  for (const auto& [operand, use] : arguments) {
    if (operand == nullptr) continue;
    const auto* array = std::get_if<Array>(operand);
    if (array == nullptr || (!entries.empty() && array->gpu != entries[0].array.gpu))
      return nullptr;
    FERRY_ASSIGN_OR_RETURN(const auto tensor, stager.FindTensor(*array, use != Use::kRead));
    if (tensor) return nullptr;
    entries.push_back(
        {*array, use, {static_cast<std::byte*>(array->data), array->dtype, array->shape}});
  }
  FERRY_RETURN_IF_ERROR(stager.connection()->late_errors().Take());
  std::unique_ptr<LocalOp> op(new LocalOp(stager, std::move(entries)));
  FERRY_RETURN_IF_ERROR(op->Prepare());
  return op;
}

LocalOp::~LocalOp() {
  // After a failure, the stream may still be using the caller's arrays and our copies.
  if (stream_ != nullptr) stream_->Synchronize().IgnoreError();
  for (Stager::Buffer& buffer : gpu_copies_) stager_.ReturnBuffer(std::move(buffer));
  for (const auto claim : claims_) stager_.connection()->claims().Remove(claim);
  released_.set_value();
}

absl::Status LocalOp::Prepare() {
  Connection& connection = *stager_.connection();
  if (const std::optional<int> ordinal = entries_[0].array.gpu) {
    FERRY_ASSIGN_OR_RETURN(cuda::Gpu* const gpu, connection.gpus().Find(*ordinal));
    FERRY_ASSIGN_OR_RETURN(stream_, connection.gpus().CallersStream(*gpu));
  }
  const std::shared_future<void> released = released_.get_future();
  std::vector<const Array*> outputs;
  for (const Entry& entry : entries_) {
    if (entry.use == Use::kRead) continue;
    outputs.push_back(&entry.array);
    claims_.push_back(connection.claims().Add(entry.array, released));
  }
  FERRY_RETURN_IF_ERROR(CheckApart(outputs));
  for (Entry& entry : entries_) {
    if (NeedsCopy(entry)) FERRY_RETURN_IF_ERROR(MakeCopy(entry));
  }
  return absl::OkStatus();
}

bool LocalOp::NeedsCopy(const Entry& entry) const {
  const Array& array = entry.array;
  if (array.numel() == 0) return false;
  if (!IsDense(array) || reinterpret_cast<uintptr_t>(array.data) % SizeOf(array.dtype) != 0) {
    return true;
  }
  return entry.use == Use::kRead && std::ranges::any_of(entries_, [&](const Entry& other) {
           return other.use != Use::kRead && Overlap(array, other.array);
         });
}

absl::Status LocalOp::MakeCopy(Entry& entry) {
  const Array& array = entry.array;
  if (stream_ != nullptr) {
    FERRY_ASSIGN_OR_RETURN(Stager::Buffer buffer,
                           stager_.TakeBuffer(array.nbytes(), &stream_->gpu()));
    entry.view.data = gpu_copies_.emplace_back(std::move(buffer)).mapped.get();
    return entry.use == Use::kWrite ? absl::OkStatus()
                                    : cuda::Pack(*stream_, array, entry.view.data);
  }
  FERRY_ASSIGN_OR_RETURN(Array copy, Array::Allocate(array.dtype, array.shape));
  entry.view.data = static_cast<std::byte*>(host_copies_.emplace_back(std::move(copy)).data);
  if (entry.use != Use::kWrite) PackOnHost(array, entry.view.data);
  return absl::OkStatus();
}

absl::Status LocalOp::Zero(const TensorView& view) {
  if (stream_ != nullptr) return stream_->Zero(view.data, view.bytes());
  std::fill_n(view.data, view.bytes(), std::byte{0});
  return absl::OkStatus();
}

absl::Status LocalOp::Cast(const TensorView& from, const TensorView& to) {
  if (to.numel() == 0) return absl::OkStatus();
  if (stream_ != nullptr) return cuda::Cast(*stream_, from, to);
  const StoreHint hint = StoreHintFor(to.bytes());
  ForEachRange(to.numel(), std::max(SizeOf(from.dtype), SizeOf(to.dtype)),
               [&](int64_t begin, int64_t end) { ferry::Cast(from, to, begin, end, hint); });
  return absl::OkStatus();
}

absl::Status LocalOp::Run(const Fp8Kernel& kernel) {
  if (stream_ != nullptr) {
    const auto convert = kernel.encode ? cuda::EncodeFp8 : cuda::DecodeFp8;
    return convert(*stream_, kernel.conversion, kernel.in, kernel.out, kernel.count);
  }
  ForEachRange(kernel.count, SizeOf(kernel.conversion.wide),
               [&](int64_t begin, int64_t end) { RunFp8(kernel, begin, end); });
  return absl::OkStatus();
}

absl::Status LocalOp::Run(const ScaledFp8Step& step) {
  if (stream_ != nullptr) return cuda::RunScaledFp8(*stream_, step);
  ForEachRange(step.count, SizeOf(step.wide_dtype),
               [&](int64_t begin, int64_t end) { RunScaledFp8(step, begin, end); });
  return absl::OkStatus();
}

absl::StatusOr<std::vector<float>> LocalOp::ReadFloats(const TensorView& view) {
  std::vector<float> values(view.numel());
  auto* const bytes = reinterpret_cast<std::byte*>(values.data());
  if (stream_ == nullptr) {
    std::copy_n(view.data, view.bytes(), bytes);
  } else if (!values.empty()) {
    FERRY_RETURN_IF_ERROR(stream_->Copy(bytes, view.data, view.bytes()));
    FERRY_RETURN_IF_ERROR(stream_->Synchronize());
  }
  return values;
}

absl::Status LocalOp::Finish() {
  for (const auto& [array, use, view] : entries_) {
    if (use == Use::kRead || view.data == array.data) continue;
    if (stream_ != nullptr) {
      FERRY_RETURN_IF_ERROR(cuda::Unpack(*stream_, view.data, array));
    } else {
      UnpackOnHost(view.data, array);
    }
  }
  if (stream_ != nullptr) FERRY_RETURN_IF_ERROR(std::exchange(stream_, nullptr)->Synchronize());
  return stager_.connection()->late_errors().Take();
}

}  // namespace ferry::internal
