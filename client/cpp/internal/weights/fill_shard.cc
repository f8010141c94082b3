#include "client/cpp/internal/weights/fill_shard.h"

#include <algorithm>

#include "client/cpp/internal/weights/gpu_copier.h"
#include "core/rounding.h"
#include "kernels/checksum/checksum.h"

namespace ferry::internal {
namespace {

// Bytes that cannot be mapped are written through a buffer of this size.
constexpr int64_t kWindowBytes = 64 * kMiB;

bool IsOnHost(const PackedState::Entry& entry) {
  return entry.packed.array != nullptr && !entry.packed.array->gpu;
}

// Calls `write(arrays, begin, end)` for each run of host arrays with no other entry between them.
absl::Status ForEachHostRun(
    const PackedState& state,
    absl::FunctionRef<absl::Status(absl::Span<const PackedArray>, int64_t, int64_t)> write) {
  const std::vector<PackedState::Entry>& entries = state.entries();
  for (size_t i = 0; i < entries.size(); ++i) {
    std::vector<PackedArray> run;
    for (; i < entries.size() && IsOnHost(entries[i]); ++i) run.push_back(entries[i].packed);
    if (run.empty()) continue;
    FERRY_RETURN_IF_ERROR(write(run, run[0].offset, RoundUp(run.back().end(), 64)));
  }
  return absl::OkStatus();
}

absl::Status WriteHostArrays(const PackedState& state, const Tensor& shard) {
  const auto window =
      std::make_unique_for_overwrite<std::byte[]>(std::min(kWindowBytes, shard.nbytes()));
  return ForEachHostRun(state, [&](auto arrays, int64_t begin, int64_t end) -> absl::Status {
    for (int64_t at = begin; at < end; at += kWindowBytes) {
      const int64_t size = std::min(kWindowBytes, end - at);
      PackOnHost(arrays, at, at + size, window.get(), nullptr);
      FERRY_ASSIGN_OR_RETURN(const Tensor range, shard.View(at, {size}));
      FERRY_RETURN_IF_ERROR(range.Write(window.get(), size));
    }
    return absl::OkStatus();
  });
}

// The shard is on a GPU, or the daemon is remote.
absl::Status FillUnmapped(const PackedState& state, const Tensor& shard) {
  FERRY_RETURN_IF_ERROR(WriteHostArrays(state, shard));
  const std::string device = shard.device();
  std::optional<Mapping> mapping;
  std::unique_ptr<cuda::Stream> stream;
  for (const PackedState::Entry& entry : state.entries()) {
    const auto& [array, offset, size, dtype] = entry.packed;
    if (IsOnHost(entry)) continue;
    if (array == nullptr || array->device() != device ||
        (array->dtype != dtype && !IsPlain(*array))) {
      FERRY_RETURN_IF_ERROR(state.CopyByDaemon(entry, shard));
      continue;
    }
    if (!mapping) {
      FERRY_ASSIGN_OR_RETURN(mapping, shard.Map());
      FERRY_ASSIGN_OR_RETURN(cuda::Gpu* const gpu, state.gpus().Find(*array->gpu));
      FERRY_ASSIGN_OR_RETURN(stream, state.gpus().CallersStream(*gpu));
    }
    FERRY_RETURN_IF_ERROR(PackOnGpu(*stream, *array, dtype, mapping->data() + offset));
  }
  return absl::OkStatus();
}

// The GPUs copy at the same time. All have stopped when this returns, also after an error.
absl::Status DownloadGpuArrays(const PackedState& state, const Pinned& shard) {
  std::vector<GpuCopier> copiers;
  const auto start = [&]() -> absl::Status {
    for (const auto& [gpu, arrays] : state.ArraysByDevice()) {
      if (!gpu) continue;
      FERRY_ASSIGN_OR_RETURN(GpuCopier opened, GpuCopier::Open(state.gpus(), *gpu, arrays));
      GpuCopier& copier = copiers.emplace_back(std::move(opened));
      if (shard.kept != nullptr) shard.kept->Register(copier.gpu());
      for (const PackedArray& packed : arrays) {
        FERRY_RETURN_IF_ERROR(copier.Download(packed, shard.data.get() + packed.offset));
      }
    }
    return absl::OkStatus();
  };
  absl::Status status = start();
  for (GpuCopier& copier : copiers) status.Update(copier.Finish());
  return status;
}

}  // namespace

absl::StatusOr<bool> FillShard(const PackedState& state, const Tensor& shard) {
  if (!state.client().is_local() || shard.device() != "cpu") {
    FERRY_RETURN_IF_ERROR(FillUnmapped(state, shard));
    return false;
  }
  FERRY_ASSIGN_OR_RETURN(const Pinned pinned, PackedState::Pin(shard));
  std::shared_ptr<void> writable;
  uint64_t* checksums = nullptr;
  const bool is_all_on_host = std::ranges::all_of(state.entries(), IsOnHost);
  if (const KeptArena* const arena = pinned.kept.get()) {
    FERRY_ASSIGN_OR_RETURN(writable, pinned.kept->OpenForWriting());
    auto* const end = reinterpret_cast<uint64_t*>(arena->data() + arena->size());
    if (is_all_on_host) checksums = end - StretchCount(pinned.size);
  }
  for (const PackedState::Entry& entry : state.entries()) {
    if (entry.packed.array == nullptr) FERRY_RETURN_IF_ERROR(state.CopyByDaemon(entry, shard));
  }
  if (!is_all_on_host) FERRY_RETURN_IF_ERROR(DownloadGpuArrays(state, pinned));
  FERRY_RETURN_IF_ERROR(ForEachHostRun(state, [&](auto arrays, int64_t begin, int64_t end) {
    PackOnHost(arrays, begin, end, pinned.data.get() + begin, checksums);
    return absl::OkStatus();
  }));
  return checksums != nullptr;
}

}  // namespace ferry::internal
