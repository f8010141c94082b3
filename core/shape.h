// Shapes. Tensors are dense and row-major.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "core/dtype.h"
#include "core/status.h"

namespace ferry {

// Empty for a 0-d tensor, which has one element.
using Shape = std::vector<int64_t>;

// So that the bytes, in any dtype, fit in 63 bits.
inline constexpr int64_t kMaxElements = int64_t{1} << 58;

// Where a tensor lies in a larger one that is split over ranks.
struct Shard {
  bool operator==(const Shard&) const = default;

  Shape global_shape;
  Shape offset;
};

// Memory that someone else owns, on the host or on a device.
struct TensorView {
  int64_t numel() const;
  int64_t bytes() const { return numel() * SizeOf(dtype); }

  std::byte* data = nullptr;
  DType dtype = DType::kUInt8;
  Shape shape;
};

// Passes if no size is negative, and the dimensions and elements are within their limits.
absl::Status CheckShape(const Shape& shape);

// Requires a shape that passed CheckShape().
int64_t ElementCount(const Shape& shape);

// Passes if a tensor of shape `local` fits in the shard's place.
absl::Status CheckShard(const Shard& shard, const Shape& local);

// Passes if `count` elements from `offset` lie within `total`.
absl::Status CheckViewBounds(int64_t offset, int64_t count, int64_t total);

// PyTorch's rule: aligned at the right, each size of `from` is that of `to`, or 1.
bool BroadcastsTo(const Shape& from, const Shape& to);

std::string FormatShape(const Shape& shape);                // "[2,3]"
std::string FormatTensor(DType dtype, const Shape& shape);  // "float32[2,3]"

}  // namespace ferry
