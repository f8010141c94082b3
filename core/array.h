#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/shape.h"

namespace ferry {

// Elements in this process's own memory, with any strides and any alignment.
struct Array {
  // Dense, on the host, and owned by the array. Requires a shape that passed CheckShape().
  static absl::StatusOr<Array> Allocate(DType dtype, Shape shape);

  int64_t numel() const { return ElementCount(shape); }
  int64_t nbytes() const { return numel() * SizeOf(dtype); }
  std::string ToString() const { return FormatTensor(dtype, shape); }
  std::string device() const { return gpu ? "cuda:" + std::to_string(*gpu) : "cpu"; }

  void* data = nullptr;  // The element whose indices are all 0.
  DType dtype = DType::kUInt8;
  Shape shape;
  std::vector<int64_t> strides;  // In elements, and of either sign. If empty: dense and row-major.
  bool read_only = false;
  // Optional. Keeps the memory alive while an op needs it, and may be dropped on any thread.
  std::shared_ptr<void> owner;
  std::optional<int> gpu;  // The memory's CUDA device, in this process's numbering.
};

// The functions below require an array that has passed CheckArray().
absl::Status CheckArray(const Array& array);

// Refuses an array that is read-only, or whose elements may share memory.
absl::Status CheckWritable(const Array& array);

struct StridedAxis {
  int64_t size;
  int64_t stride_bytes;
};

// The fewest axes that visit the elements in row-major order, innermost first. At least one.
std::vector<StridedAxis> MergedAxes(const Array& array);

bool IsDense(const Array& array);

// The addresses from an array's lowest byte to just past its highest.
struct Extent {
  bool Overlaps(const Extent& other) const {
    return std::max(begin, other.begin) < std::min(end, other.end);
  }

  uintptr_t begin = 0;
  uintptr_t end = 0;
};
Extent ExtentOf(const Array& array);

// Whether the arrays share a byte. Two columns of one matrix do not.
bool Overlap(const Array& a, const Array& b);

}  // namespace ferry
