#include "client/cpp/internal/weights/into_writer.h"

#include <algorithm>

namespace ferry::internal {

absl::Status IntoWriter::OpenCopy(const Tensor& copy) {
  copy_ = copy;
  for (auto& [gpu, arrays] : state_.ArraysByDevice()) targets_[gpu].arrays = std::move(arrays);
  if (targets_.empty()) return absl::OkStatus();
  if (state_.client().is_local()) {
    FERRY_ASSIGN_OR_RETURN(sources_.emplace_back(), PackedState::Pin(copy));
    return OpenGpus();
  }
  FERRY_ASSIGN_OR_RETURN(const Array own, Array::Allocate(DType::kUInt8, copy.shape()));
  sources_.push_back({{own.owner, static_cast<std::byte*>(own.data)}});
  FERRY_RETURN_IF_ERROR(copy.Read(own.data, own.nbytes()));
  received_bytes_ = own.nbytes();
  return absl::OkStatus();
}

absl::StatusOr<bool> IntoWriter::OpenShards(const std::vector<Tensor>& shards,
                                            const ReadPlan& plan) {
  for (const Tensor& shard : shards) {
    FERRY_ASSIGN_OR_RETURN(sources_.emplace_back(), PackedState::Pin(shard));
  }
  auto step = plan.steps.begin();
  for (const auto& [packed, operand] : state_.entries()) {
    if (packed.array == nullptr || !IsPlain(*packed.array)) return false;
    Target& target = targets_[packed.array->gpu];
    if (std::ranges::binary_search(plan.padded_offsets, packed.offset)) {
      target.padded.push_back(packed.array);
    }
    // The entries mostly come in the order of the steps.
    if (step == plan.steps.end() || step->to.offset != packed.offset) {
      step = std::ranges::lower_bound(plan.steps, packed.offset, {},
                                      [](const ReadPlan::Step& any) { return any.to.offset; });
    }
    for (; step != plan.steps.end() && step->to.offset < packed.end(); ++step) {
      const Tile& tile = step->tile;
      if (tile.source < 0 || tile.source >= std::ssize(sources_) || tile.sent != packed.dtype ||
          tile.from.End(tile.shape, SizeOf(tile.stored)) > sources_[tile.source].size ||
          step->to.End(tile.shape, SizeOf(tile.sent)) > packed.end()) {
        return absl::DataLossError("the daemon's read plan does not fit its shards");
      }
      TilePlace to = step->to;
      to.offset -= packed.offset;
      target.tiles.push_back({{sources_[tile.source].data.get(), tile.from, tile.stored},
                              {static_cast<std::byte*>(packed.array->data), to, tile.sent},
                              tile.shape});
      if (packed.array->gpu && !GpuCopier::CanUpload(target.tiles.back())) return false;
    }
  }
  FERRY_RETURN_IF_ERROR(OpenGpus());
  return true;
}

absl::Status IntoWriter::OpenGpus() {
  for (auto& [gpu, target] : targets_) {
    if (!gpu) continue;
    FERRY_ASSIGN_OR_RETURN(target.copier, GpuCopier::Open(state_.gpus(), *gpu, target.arrays));
    for (const Pinned& source : sources_) {
      if (source.kept != nullptr) source.kept->Register(target.copier->gpu());
    }
  }
  return absl::OkStatus();
}

absl::Status IntoWriter::WriteOnGpu(Target& target) {
  for (const PackedArray& packed : target.arrays) {
    FERRY_RETURN_IF_ERROR(target.copier->Upload(sources_[0].data.get() + packed.offset, packed));
  }
  for (const Array* array : target.padded) FERRY_RETURN_IF_ERROR(target.copier->Zero(*array));
  return target.copier->Upload(target.tiles);
}

absl::Status IntoWriter::Write() {
  // These first, since they fail if the daemon dies. The tensors that they write die with it.
  for (const PackedState::Entry& entry : state_.entries()) {
    if (entry.packed.array == nullptr) FERRY_RETURN_IF_ERROR(state_.CopyByDaemon(entry, *copy_));
  }
  absl::Status status;
  for (auto& [gpu, target] : targets_) {
    if (gpu && status.ok()) status = WriteOnGpu(target);
  }
  if (const auto host = targets_.find(std::nullopt); host != targets_.end() && status.ok()) {
    const Target& target = host->second;
    if (!target.arrays.empty()) UnpackOnHost(sources_[0].data.get(), target.arrays);
    for (const Array* array : target.padded) {
      std::fill_n(static_cast<std::byte*>(array->data), array->nbytes(), std::byte{0});
    }
    CopyTilesOnHost(target.tiles);
  }
  // The sources and the scratch memory go with this object.
  for (auto& [gpu, target] : targets_) {
    if (gpu) status.Update(target.copier->Finish());
  }
  return status;
}

}  // namespace ferry::internal
