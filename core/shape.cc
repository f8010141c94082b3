#include "core/shape.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/limits.h"

namespace ferry {

int64_t TensorView::numel() const { return ElementCount(shape); }

absl::Status CheckShape(const Shape& shape) {
  if (shape.size() > kMaxDimensions) {
    return InvalidArgument("the shape has %d dimensions; merge some to meet the limit of %d",
                           shape.size(), kMaxDimensions);
  }
  int64_t product = 1;  // Without the zeros, so that no partial product overflows either.
  for (const int64_t size : shape) {
    if (size < 0) return InvalidArgument("the shape %s has a negative size", FormatShape(shape));
    if (size > kMaxElements / product) {
      return InvalidArgument("the shape %s is past the limit of 2^58 elements", FormatShape(shape));
    }
    product *= std::max<int64_t>(size, 1);
  }
  return absl::OkStatus();
}

int64_t ElementCount(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

absl::Status CheckShard(const Shard& shard, const Shape& local) {
  FERRY_RETURN_IF_ERROR(CheckShape(shard.global_shape));
  if (shard.global_shape.size() != local.size() || shard.offset.size() != local.size()) {
    return InvalidArgument(
        "the shard's global shape has %d entries and its offset %d; give one for each dimension "
        "of %s",
        shard.global_shape.size(), shard.offset.size(), FormatShape(local));
  }
  for (size_t i = 0; i < local.size(); ++i) {
    if (shard.offset[i] < 0 || shard.offset[i] > shard.global_shape[i] - local[i]) {
      return InvalidArgument("a shard of shape %s at offset %s does not fit in the global shape %s",
                             FormatShape(local), FormatShape(shard.offset),
                             FormatShape(shard.global_shape));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckViewBounds(int64_t offset, int64_t count, int64_t total) {
  if (offset >= 0 && offset <= total - count) return absl::OkStatus();
  return InvalidArgument("a view of %d elements at offset %d does not fit in the tensor's %d",
                         count, offset, total);
}

bool BroadcastsTo(const Shape& from, const Shape& to) {
  return from.size() <= to.size() &&
         std::equal(from.rbegin(), from.rend(), to.rbegin(),
                    [](int64_t source, int64_t target) { return source == target || source == 1; });
}

std::string FormatShape(const Shape& shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ","), "]");
}

std::string FormatTensor(DType dtype, const Shape& shape) {
  return absl::StrCat(NameOf(dtype), FormatShape(shape));
}

}  // namespace ferry
