#include "client/cpp/internal/weights/gpu_copier.h"

#include <algorithm>

#include "core/rounding.h"
#include "kernels/cast/cuda_cast.h"
#include "kernels/copy/cuda_copy.h"

namespace ferry::internal {
namespace {

// An array is cast this much at a time, at the start of the scratch memory.
constexpr int64_t kCastBytes = 64 * kMiB;

bool IsCast(const PackedArray& packed) { return packed.dtype != packed.array->dtype; }

// An array that a kernel must first make dense is put after that room.
int64_t RoomForCast(const PackedArray& packed) {
  return IsCast(packed) ? RoundUp(std::min(packed.size, kCastBytes), 256) : 0;
}

bool MustBePacked(const PackedArray& packed) {
  return IsCast(packed) ? !IsPlain(*packed.array) : !IsDense(*packed.array);
}

bool IsDense(const TileCopy& tile) {
  const int64_t width = SizeOf(tile.to.dtype);
  return tile.from.place.IsDense(tile.shape, width) && tile.to.place.IsDense(tile.shape, width);
}

}  // namespace

absl::Status PackOnGpu(cuda::Stream& stream, const Array& array, DType dtype, std::byte* dense) {
  if (array.dtype == dtype) return cuda::Pack(stream, array, dense);
  return cuda::Cast(stream, {static_cast<std::byte*>(array.data), array.dtype, array.shape},
                    {dense, dtype, array.shape});
}

absl::StatusOr<GpuCopier> GpuCopier::Open(Gpus& gpus, int ordinal,
                                          absl::Span<const PackedArray> arrays) {
  GpuCopier copier;
  FERRY_ASSIGN_OR_RETURN(cuda::Gpu* const gpu, gpus.Find(ordinal));
  FERRY_ASSIGN_OR_RETURN(copier.stream_, gpus.CallersStream(*gpu));
  int64_t size = 0;
  for (const PackedArray& packed : arrays) {
    size =
        std::max(size, RoomForCast(packed) + (MustBePacked(packed) ? packed.array->nbytes() : 0));
  }
  if (size == 0) return copier;
  FERRY_ASSIGN_OR_RETURN(const int64_t granularity, gpu->Granularity());
  auto scratch = gpu->Allocate(RoundUp(size, granularity));
  if (absl::IsResourceExhausted(scratch.status()) && gpus.can_free_cache() && gpus.FreeCache()) {
    scratch = gpu->Allocate(RoundUp(size, granularity));
  }
  FERRY_ASSIGN_OR_RETURN(copier.scratch_, std::move(scratch));
  return copier;
}

absl::Status GpuCopier::Download(const PackedArray& packed, std::byte* host) {
  const Array& array = *packed.array;
  auto* dense = static_cast<std::byte*>(array.data);
  if (MustBePacked(packed)) {
    dense = scratch_->data() + RoomForCast(packed);
    FERRY_RETURN_IF_ERROR(cuda::Pack(*stream_, array, dense));
  }
  if (!IsCast(packed)) return stream_->Copy(host, dense, packed.size);
  const int64_t width = SizeOf(packed.dtype);
  for (int64_t at = 0; at < packed.size; at += kCastBytes) {
    const int64_t size = std::min(kCastBytes, packed.size - at);
    const Array part = {dense + at / width * SizeOf(array.dtype), array.dtype, {size / width}};
    FERRY_RETURN_IF_ERROR(PackOnGpu(*stream_, part, packed.dtype, scratch_->data()));
    FERRY_RETURN_IF_ERROR(stream_->Copy(host + at, scratch_->data(), size));
  }
  return absl::OkStatus();
}

absl::Status GpuCopier::Upload(const std::byte* host, const PackedArray& packed) {
  const Array& array = *packed.array;
  if (!MustBePacked(packed)) {
    return stream_->Copy(static_cast<std::byte*>(array.data), host, packed.size);
  }
  FERRY_RETURN_IF_ERROR(stream_->Copy(scratch_->data(), host, packed.size));
  return cuda::Unpack(*stream_, scratch_->data(), array);
}

bool GpuCopier::CanUpload(const TileCopy& tile) {
  const int64_t width = SizeOf(tile.to.dtype);
  const auto has_pitch = [&](const TilePlace& place) {
    return place.HasDenseRows(tile.shape, width) &&
           place.row_stride >= tile.shape.columns * width && place.row_stride <= INT32_MAX;
  };
  return tile.from.dtype == tile.to.dtype &&
         (IsDense(tile) || (has_pitch(tile.from.place) && has_pitch(tile.to.place)));
}

absl::Status GpuCopier::Upload(absl::Span<const TileCopy> tiles) {
  const auto size_of = [](const TileCopy& tile) {
    return tile.shape.numel() * SizeOf(tile.to.dtype);
  };
  for (size_t i = 0; i < tiles.size();) {
    const auto& [from, to, shape] = tiles[i];
    if (!IsDense(tiles[i])) {
      ++i;
      FERRY_RETURN_IF_ERROR(stream_->UploadRows(to.first(), to.place.row_stride, from.first(),
                                                from.place.row_stride,
                                                shape.columns * SizeOf(to.dtype), shape.rows));
      continue;
    }
    // The tiles that one tensor was cut into go as one again. Two arrays that are neighbours do
    // not, since they may be two allocations.
    int64_t size = 0;
    for (; i < tiles.size() && IsDense(tiles[i]) && tiles[i].to.base == to.base &&
           tiles[i].from.first() == from.first() + size && tiles[i].to.first() == to.first() + size;
         ++i) {
      size += size_of(tiles[i]);
    }
    FERRY_RETURN_IF_ERROR(stream_->Copy(to.first(), from.first(), size));
  }
  return absl::OkStatus();
}

absl::Status GpuCopier::Zero(const Array& array) {
  return stream_->Zero(static_cast<std::byte*>(array.data), array.nbytes());
}

}  // namespace ferry::internal
