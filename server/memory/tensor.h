#pragma once

#include <memory>
#include <optional>

#include "core/shape.h"
#include "server/memory/pool.h"

namespace ferry::server {

// A tensor, or a contiguous view of one. Each copy keeps the bytes alive.
struct Tensor {
  Device& device() const { return *storage->device; }
  std::byte* data() const { return storage->data + offset_bytes; }
  int64_t numel() const { return ElementCount(shape); }
  int64_t bytes() const { return numel() * SizeOf(dtype); }
  TensorView view() const { return {data(), dtype, shape}; }
  std::string ToString() const { return FormatTensor(dtype, shape); }

  DType dtype = DType::kUInt8;
  Shape shape;
  std::optional<Shard> shard;
  std::shared_ptr<Storage> storage;
  int64_t offset_bytes = 0;
  bool read_only = false;  // Other clients have these bytes too.
};

inline bool Overlap(const Tensor& a, const Tensor& b) {
  return a.storage == b.storage &&
         std::max(a.offset_bytes, b.offset_bytes) <
             std::min(a.offset_bytes + a.bytes(), b.offset_bytes + b.bytes());
}

}  // namespace ferry::server
