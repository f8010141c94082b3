#include "core/array.h"

#include <algorithm>
#include <cstdlib>

#include "core/text.h"

namespace ferry {
namespace {

void Merge(std::vector<StridedAxis>& axes, StridedAxis outer) {
  if (outer.size == 1) return;
  if (!axes.empty() && outer.stride_bytes == axes.back().size * axes.back().stride_bytes) {
    axes.back().size *= outer.size;
  } else {
    axes.push_back(outer);
  }
}

// The bytes of an array that has elements, as contiguous runs from its lowest address up.
class Runs {
 public:
  explicit Runs(const Array& array) : lowest_(ExtentOf(array).begin) {
    std::vector<StridedAxis> sorted = MergedAxes(array);
    for (StridedAxis& axis : sorted) axis.stride_bytes = std::abs(axis.stride_bytes);
    std::ranges::sort(sorted, {}, &StridedAxis::stride_bytes);
    axes_ = {{SizeOf(array.dtype), 1}};
    int64_t reach = SizeOf(array.dtype);
    for (const StridedAxis& axis : sorted) {
      repeats_ |= axis.size > 1 && axis.stride_bytes == 0;
      if (axis.size == 1 || axis.stride_bytes == 0) continue;
      ascending_ &= axis.stride_bytes >= reach;
      reach += (axis.size - 1) * axis.stride_bytes;
      Merge(axes_, axis);
    }
    for (size_t i = 1; i < axes_.size(); ++i) count_ *= axes_[i].size;
  }

  // Some axis is broadcast.
  bool repeats() const { return repeats_; }
  // Each run ends before the next begins. Only hand-made strides can break that.
  bool ascending() const { return ascending_; }
  int64_t count() const { return count_; }

  Extent operator[](int64_t index) const {
    uintptr_t begin = lowest_;
    for (size_t i = 1; i < axes_.size(); index /= axes_[i++].size) {
      begin += index % axes_[i].size * axes_[i].stride_bytes;
    }
    return {begin, begin + axes_[0].size};
  }

 private:
  uintptr_t lowest_;
  std::vector<StridedAxis> axes_;  // The first is the run's own bytes.
  int64_t count_ = 1;
  bool repeats_ = false;
  bool ascending_ = true;
};

}  // namespace

absl::StatusOr<Array> Array::Allocate(DType dtype, Shape shape) {
  Array array = {.dtype = dtype, .shape = std::move(shape)};
  array.data = std::malloc(std::max<int64_t>(array.nbytes(), 1));
  if (array.data == nullptr) {
    return absl::ResourceExhaustedError("this process cannot allocate " +
                                        FormatSize(array.nbytes()));
  }
  array.owner = {array.data, std::free};
  return array;
}

absl::Status CheckArray(const Array& array) {
  FERRY_RETURN_IF_ERROR(CheckShape(array.shape));
  if (!array.strides.empty() && array.strides.size() != array.shape.size()) {
    return InvalidArgument("the array %s has the strides %s; give one for each size, or none",
                           array.ToString(), FormatShape(array.strides));
  }
  if (array.data == nullptr && array.numel() > 0) {
    return InvalidArgument("the array %s has no memory of its own; give the tensor that it wraps",
                           array.ToString());
  }
  return absl::OkStatus();
}

absl::Status CheckWritable(const Array& array) {
  if (array.read_only) {
    return InvalidArgument("the output %s is read-only; give a writable copy", array.ToString());
  }
  if (IsDense(array)) return absl::OkStatus();
  if (const Runs runs(array); runs.ascending() && !runs.repeats()) return absl::OkStatus();
  return InvalidArgument(
      "the output %s has the strides %s, under which elements may share memory; give a contiguous "
      "copy",
      array.ToString(), FormatShape(array.strides));
}

std::vector<StridedAxis> MergedAxes(const Array& array) {
  const int64_t width = SizeOf(array.dtype);
  std::vector<StridedAxis> axes;
  if (array.numel() > 0) {
    for (size_t i = array.strides.size(); i-- > 0;) {
      Merge(axes, {array.shape[i], array.strides[i] * width});
    }
  }
  if (axes.empty()) axes.push_back({array.numel(), width});
  return axes;
}

bool IsDense(const Array& array) {
  int64_t expected = 1;
  for (size_t i = array.strides.size(); i-- > 0; expected *= array.shape[i]) {
    if (array.shape[i] != 1 && array.strides[i] != expected) return array.numel() == 0;
  }
  return true;
}

Extent ExtentOf(const Array& array) {
  if (array.numel() == 0) return {};
  const auto first = reinterpret_cast<uintptr_t>(array.data);
  if (IsDense(array)) return {first, first + array.nbytes()};
  Extent extent = {first, first + SizeOf(array.dtype)};
  for (const StridedAxis& axis : MergedAxes(array)) {
    (axis.stride_bytes < 0 ? extent.begin : extent.end) += (axis.size - 1) * axis.stride_bytes;
  }
  return extent;
}

bool Overlap(const Array& a, const Array& b) {
  if (!ExtentOf(a).Overlaps(ExtentOf(b))) return false;
  const Runs first(a);
  const Runs second(b);
  if (!first.ascending() || !second.ascending()) return true;
  for (int64_t i = 0, j = 0; i < first.count() && j < second.count();) {
    if (first[i].Overlaps(second[j])) return true;
    ++(first[i].end < second[j].end ? i : j);
  }
  return false;
}

}  // namespace ferry
