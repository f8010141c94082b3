// Internal: the one copy that fills a reader's `into`.
#pragma once

#include "client/cpp/internal/weights/gpu_copier.h"
#include "client/cpp/internal/weights/packed_state.h"
#include "plan/read_request.h"

namespace ferry::internal {

// Opening maps or receives all the bytes, and gets all other memory. From its first write to this
// process's memory until its last, Write() then needs nothing of the daemon.
class IntoWriter {
 public:
  explicit IntoWriter(PackedState state) : state_(std::move(state)) {}

  absl::Status OpenCopy(const Tensor& copy);
  // False if the plan cannot fill these tensors, which must be dense arrays. On a GPU it may not
  // cast them either. Ask for a cached copy then.
  absl::StatusOr<bool> OpenShards(const std::vector<Tensor>& shards, const ReadPlan& plan);

  absl::Status Write();

  // By OpenCopy(), from a remote daemon.
  int64_t received_bytes() const { return received_bytes_; }

 private:
  // The work for the host or for one GPU.
  struct Target {
    std::vector<PackedArray> arrays;  // From the cached copy.
    std::vector<const Array*> padded;
    std::vector<TileCopy> tiles;
    std::optional<GpuCopier> copier;
  };

  absl::Status OpenGpus();
  absl::Status WriteOnGpu(Target& target);

  const PackedState state_;
  std::optional<Tensor> copy_;
  std::vector<Pinned> sources_;
  std::map<std::optional<int>, Target> targets_;
  int64_t received_bytes_ = 0;
};

}  // namespace ferry::internal
