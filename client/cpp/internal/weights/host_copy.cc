#include "client/cpp/internal/weights/host_copy.h"

#include <algorithm>

#include "core/os/parallel.h"
#include "core/rounding.h"
#include "kernels/cast/cast.h"
#include "kernels/checksum/checksum.h"
#include "kernels/copy/copy.h"
#include "kernels/copy/strided_copy.h"

namespace ferry::internal {
namespace {

// What is packed, hashed and written at a time. It stays in the first-level cache.
constexpr int64_t kBlockBytes = kStretchBytes;

// Packs ascending ranges of the arrays' bytes.
class Cursor {
 public:
  Cursor(absl::Span<const PackedArray> arrays, int64_t start)
      : next_(std::ranges::upper_bound(arrays, start, {}, &PackedArray::end)), end_(arrays.end()) {}

  void Pack(int64_t at, int64_t end, std::byte* out) {
    while (at < end) {
      const bool is_gap = next_ == end_ || at < next_->offset;
      const int64_t stop =
          next_ == end_ ? end : std::min(end, is_gap ? next_->offset : next_->end());
      if (is_gap) {
        std::fill_n(out, stop - at, std::byte{0});
      } else {
        PackElements(at - next_->offset, stop - at, out);
        if (stop == next_->end()) ++next_;
      }
      out += stop - at;
      at = stop;
    }
  }

 private:
  void PackElements(int64_t offset, int64_t size, std::byte* out) {
    const Array& array = *next_->array;
    if (std::exchange(current_, next_) != next_) {
      strided_.reset();
      if (!IsPlain(array)) strided_.emplace(array);
    }
    const std::byte* from = static_cast<std::byte*>(array.data);
    const bool is_cast = array.dtype != next_->dtype;
    if (!strided_ && !is_cast) return CopyUnfenced({from + offset, out, size}, StoreHint::kCached);
    const int64_t first = offset / SizeOf(next_->dtype);
    const int64_t count = size / SizeOf(next_->dtype);
    if (!is_cast) return strided_->Pack(first, first + count, out);
    if (strided_) {
      uncast_.resize(count * SizeOf(array.dtype));
      strided_->Pack(first, first + count, uncast_.data());
    }
    from = strided_ ? uncast_.data() : from + first * SizeOf(array.dtype);
    CastRun(array.dtype, from, next_->dtype, out, count, StoreHint::kCached);
  }

  const PackedArray* next_;
  const PackedArray* const end_;
  const PackedArray* current_ = nullptr;  // The array that `strided_` was made for.
  std::optional<StridedCopy> strided_;
  std::vector<std::byte> uncast_;
};

}  // namespace

bool IsPlain(const Array& array) {
  return IsDense(array) && reinterpret_cast<uintptr_t>(array.data) % SizeOf(array.dtype) == 0;
}

// The hash is of the block and not of the array, so it fits the shard even if the program changes
// the array meanwhile.
void PackOnHost(absl::Span<const PackedArray> arrays, int64_t begin, int64_t end, std::byte* out,
                uint64_t* checksums) {
  const StoreHint hint = StoreHintFor(end - begin);
  ForEachPart(DivideRoundingUp(end - begin, kPartBytes), [&](int64_t part) {
    alignas(64) std::byte block[kBlockBytes];
    const int64_t first = begin + part * kPartBytes;
    Cursor cursor(arrays, first);
    for (int64_t at = first; at < std::min(end, first + kPartBytes); at += kBlockBytes) {
      const int64_t size = std::min(kBlockBytes, end - at);
      cursor.Pack(at, at + size, block);
      CopyUnfenced({block, out + (at - begin), size}, hint);
      if (checksums != nullptr) checksums[at / kStretchBytes] = Checksum(block, size);
    }
    Fence(hint);
  });
}

void UnpackOnHost(const std::byte* packed, absl::Span<const PackedArray> arrays) {
  std::vector<TileCopy> dense;
  std::vector<const PackedArray*> strided;
  for (const PackedArray& one : arrays) {
    if (!IsDense(*one.array)) {
      strided.push_back(&one);
      continue;
    }
    for (int64_t at = 0; at < one.size; at += kPartBytes) {
      const TileShape shape = {1, std::min(kPartBytes, one.size - at)};
      dense.push_back({{packed, {one.offset + at, 0, 1}},
                       {static_cast<std::byte*>(one.array->data), {at, 0, 1}},
                       shape});
    }
  }
  CopyTilesOnHost(dense);
  ForEachPart(std::ssize(strided), [&](int64_t i) {
    const Array& array = *strided[i]->array;
    StridedCopy(array).Unpack(packed + strided[i]->offset, 0, array.numel());
  });
}

void CopyTilesOnHost(absl::Span<const TileCopy> tiles) {
  std::vector<size_t> starts;
  int64_t total = 0;
  for (size_t i = 0; i < tiles.size(); ++i) {
    if (total >= std::ssize(starts) * kPartBytes) starts.push_back(i);
    total += tiles[i].shape.numel() * SizeOf(tiles[i].to.dtype);
  }
  starts.push_back(tiles.size());
  ForEachPart(std::ssize(starts) - 1, [&](int64_t part) {
    for (size_t i = starts[part]; i < starts[part + 1]; ++i) {
      CopyTile(tiles[i].from, tiles[i].to, tiles[i].shape, StoreHintFor(total));
    }
  });
}

}  // namespace ferry::internal
