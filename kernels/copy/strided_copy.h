#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/array.h"
#include "kernels/store_hint.h"

namespace ferry {

// Copies an array's elements, counted in row-major order, to and from dense bytes that do not
// overlap the array. Never touches the gaps between a strided array's elements.
class StridedCopy {
 public:
  // Requires an array that passed CheckArray(), and whose memory outlives this.
  // `hint` is for a caller that copies a large array in parts, each of which would look small.
  explicit StridedCopy(const Array& array, StoreHint hint = StoreHint::kCached);

  // Elements [begin, end), which start at `dense`.
  void Pack(int64_t begin, int64_t end, std::byte* dense) const;
  void Unpack(const std::byte* dense, int64_t begin, int64_t end) const;

 private:
  template <typename Visit>
  void ForEachRow(int64_t begin, int64_t end, Visit visit) const;

  std::byte* const data_;
  const int64_t width_;
  const StoreHint hint_;
  const std::vector<StridedAxis> axes_;
};

}  // namespace ferry
