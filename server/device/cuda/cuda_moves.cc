#include "server/device/cuda/cuda_moves.h"

#include <algorithm>

#include "kernels/cast/cuda_cast.h"

namespace ferry::server {
namespace {

// One chunk of a move.
struct Chunk {
  TensorView In(std::byte* buffer, DType dtype) const { return {buffer, dtype, from.shape}; }

  TensorView from;
  TensorView to;
  Pipeline::Slot slot;
};

TensorView Slice(const TensorView& whole, int64_t begin, int64_t end) {
  return {whole.data + begin * SizeOf(whole.dtype), whole.dtype, {end - begin}};
}

// Has `copy` bring a chunk of `dtype` onto the GPU, and casts it there if need be.
absl::Status Land(cuda::Stream& stream, const Chunk& chunk, DType dtype,
                  absl::FunctionRef<absl::Status(std::byte* to)> copy) {
  if (dtype == chunk.to.dtype) return copy(chunk.to.data);
  FERRY_RETURN_IF_ERROR(copy(chunk.slot.on_gpu));
  return cuda::Cast(stream, chunk.In(chunk.slot.on_gpu, dtype), chunk.to);
}

void Upload(const CudaEngines& engines, const Chunk& chunk, Done done) {
  const bool narrows = SizeOf(chunk.to.dtype) <= SizeOf(chunk.from.dtype);
  const TensorView pinned = chunk.In(chunk.slot.pinned, (narrows ? chunk.to : chunk.from).dtype);
  auto send = [chunk, pinned](cuda::Stream& stream) {
    return Land(stream, chunk, pinned.dtype,
                [&](std::byte* to) { return stream.Copy(to, pinned.data, pinned.bytes()); });
  };
  engines.host.Launch(CastKernel{chunk.from, pinned}, {},
                      [&engines, send, done = std::move(done)](const absl::Status& cast) mutable {
                        cast.ok() ? engines.issuer.Run(send, std::move(done)) : done(cast);
                      });
}

void Download(const CudaEngines& engines, const Chunk& chunk, Done done) {
  const bool narrows = SizeOf(chunk.to.dtype) < SizeOf(chunk.from.dtype);
  const TensorView pinned = chunk.In(chunk.slot.pinned, (narrows ? chunk.to : chunk.from).dtype);
  engines.issuer.Run(
      [chunk, pinned, narrows](cuda::Stream& stream) {
        const TensorView leaving = narrows ? chunk.In(chunk.slot.on_gpu, pinned.dtype) : chunk.from;
        if (narrows) FERRY_RETURN_IF_ERROR(cuda::Cast(stream, chunk.from, leaving));
        return stream.Copy(pinned.data, leaving.data, pinned.bytes());
      },
      [&engines, kernel = CastKernel{pinned, chunk.to},
       done = std::move(done)](const absl::Status& copied) mutable {
        copied.ok() ? engines.host.Launch(std::move(kernel), {}, std::move(done)) : done(copied);
      });
}

// Where two GPUs have no link, the driver goes through pinned memory of its own.
void Fetch(const CudaEngines& engines, CudaArena& source, const Chunk& chunk, Done done) {
  engines.issuer.Run(
      [&source, chunk](cuda::Stream& stream) {
        FERRY_RETURN_IF_ERROR(source.ShareWith(stream.gpu()));
        return Land(stream, chunk, chunk.from.dtype, [&](std::byte* to) {
          return stream.CopyFromPeer(to, source.gpu(), chunk.from.data, chunk.from.bytes());
        });
      },
      std::move(done));
}

}  // namespace

void Move(const CudaEngines& engines, const TensorView& from, const TensorView& to,
          std::stop_token stop, Done done) {
  if (to.numel() == 0) return done(absl::OkStatus());
  CudaArena* const source = engines.arenas.Find(from.data);
  const bool inward = engines.arenas.Find(to.data) != nullptr;
  if (inward && source != nullptr && &source->gpu() == &engines.gpu) {
    return engines.issuer.Run(
        [from, to](cuda::Stream& stream) { return cuda::Cast(stream, from, to); }, std::move(done));
  }
  if (inward && source != nullptr && from.dtype == to.dtype) {
    return Fetch(engines, *source, {from, to}, std::move(done));  // It needs no slot.
  }
  const auto carry = [&engines, from, to, source, inward](int64_t begin, int64_t end,
                                                          Pipeline::Slot slot, Done carried) {
    const Chunk chunk = {Slice(from, begin, end), Slice(to, begin, end), slot};
    if (!inward) return Download(engines, chunk, std::move(carried));
    if (source == nullptr) return Upload(engines, chunk, std::move(carried));
    Fetch(engines, *source, chunk, std::move(carried));
  };
  const int64_t width = source != nullptr && inward
                            ? SizeOf(from.dtype)
                            : std::min(SizeOf(from.dtype), SizeOf(to.dtype));
  engines.pipeline.Run(to.numel(), Pipeline::kChunkBytes / width, carry, std::move(stop),
                       std::move(done));
}

}  // namespace ferry::server
