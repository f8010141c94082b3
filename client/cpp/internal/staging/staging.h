// Internal: stages one op's operands. Has a StagingArea per device, and uses the client's Stager.
#pragma once

#include <future>
#include <map>
#include <memory>
#include <vector>

#include "client/cpp/internal/staging/staging_area.h"
#include "client/cpp/operand.h"

namespace ferry::internal {

// Add() each operand, then Commit(), then make the call, and Finish() once it has succeeded.
class Staging {
 public:
  // `timeout` is for each wait for an earlier op on an operand.
  explicit Staging(std::shared_ptr<Stager> stager,
                   absl::Duration timeout = absl::InfiniteDuration())
      : stager_(std::move(stager)), timeout_(timeout) {}
  Staging(const Staging&) = delete;
  ~Staging();

  // `ref` must stay where it is until Commit(), which also reports any error.
  void Add(const Operand& operand, Use use, v1::TensorRef& ref);
  void Add(const Parts& parts, Use use, v1::Parts& proto);

  // Null unless the op's one operand is a host array that is worth copying in while the op runs.
  StagingArea* area_for_late_copy();

  // Copies the inputs in, and has `task` wait for the caller's streams.
  absl::Status Commit(v1::TaskOptions& task);

  bool empty() const { return areas_.empty(); }

  // Null unless the op is ordered with the stream of just one GPU.
  StagingArea* only_gpu_area();

  // Copies the outputs back.
  absl::Status Finish();

 private:
  absl::Status Place(const Operand& operand, Use use, v1::TensorRef& ref);
  StagingArea& AreaOn(cuda::Gpu* gpu);
  absl::Status CheckOutputsApart();

  const std::shared_ptr<Stager> stager_;
  const absl::Duration timeout_;
  absl::Status status_;
  std::map<cuda::Gpu*, StagingArea> areas_;  // Null is the host.
  std::vector<Tensor> in_place_;  // Keeps their handles open until the call has been made.
  std::vector<Claims::Id> claims_;
  std::promise<void> released_;
};

}  // namespace ferry::internal
