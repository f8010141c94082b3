#include "client/cpp/internal/staging/staging.h"
#include "core/limits.h"

namespace ferry::internal {

Staging::~Staging() {
  areas_.clear();
  for (const auto claim : claims_) stager_->connection()->claims().Remove(claim);
  released_.set_value();
}

void Staging::Add(const Operand& operand, Use use, v1::TensorRef& ref) {
  if (status_.ok()) status_ = Place(operand, use, ref);
}

absl::Status Staging::Place(const Operand& operand, Use use, v1::TensorRef& ref) {
  FERRY_ASSIGN_OR_RETURN(Operand resolved, stager_->Resolve(operand, use != Use::kRead, timeout_));
  if (auto* tensor = std::get_if<Tensor>(&resolved)) {
    FERRY_RETURN_IF_ERROR(tensor->Admit(*stager_->connection(), timeout_));
    ref = tensor->Ref();
    if (cuda::Gpu* const gpu = tensor->mapped_gpu()) AreaOn(gpu);
    in_place_.push_back(std::move(*tensor));
    return absl::OkStatus();
  }
  auto& array = std::get<Array>(resolved);
  cuda::Gpu* gpu = nullptr;
  if (array.gpu) {
    FERRY_ASSIGN_OR_RETURN(gpu, stager_->connection()->gpus().Find(*array.gpu));
  }
  AreaOn(gpu).staged().push_back({std::move(array), use, &ref});
  return absl::OkStatus();
}

StagingArea& Staging::AreaOn(cuda::Gpu* gpu) {
  return areas_.try_emplace(gpu, *stager_, gpu).first->second;
}

StagingArea* Staging::only_gpu_area() {
  return areas_.size() == 1 && areas_.begin()->first != nullptr ? &areas_.begin()->second : nullptr;
}

StagingArea* Staging::area_for_late_copy() {
  constexpr int64_t kSmallest = 8 * kMiB;
  if (areas_.size() != 1 || !areas_.contains(nullptr)) return nullptr;
  StagingArea& area = areas_.at(nullptr);
  const bool is_worth_it = stager_->connection()->mapper() != nullptr &&
                           area.staged().size() == 1 &&
                           area.staged()[0].array.nbytes() >= kSmallest;
  return is_worth_it ? &area : nullptr;
}

void Staging::Add(const Parts& parts, Use use, v1::Parts& proto) {
  if (parts.whole) Add(*parts.whole, use, *proto.mutable_tensor());
  proto.mutable_splits()->Add(parts.splits.begin(), parts.splits.end());
  for (const Operand& part : parts.list) Add(part, use, *proto.add_list());
}

absl::Status Staging::CheckOutputsApart() {
  std::vector<const Array*> outputs;
  for (auto& [gpu, area] : areas_) {
    for (const StagingArea::Staged& staged : area.staged()) {
      if (staged.use != Use::kRead) outputs.push_back(&staged.array);
    }
  }
  return CheckApart(outputs);
}

absl::Status Staging::Commit(v1::TaskOptions& task) {
  Connection& connection = *stager_->connection();
  FERRY_RETURN_IF_ERROR(status_);
  FERRY_RETURN_IF_ERROR(connection.late_errors().Take());
  if (empty()) return absl::OkStatus();
  FERRY_RETURN_IF_ERROR(CheckOutputsApart());
  const std::shared_future<void> released = released_.get_future();
  for (auto& [gpu, area] : areas_) {
    FERRY_RETURN_IF_ERROR(area.Allocate());
    for (const StagingArea::Staged& staged : area.staged()) {
      *staged.ref = staged.slot->Ref();
      if (staged.use != Use::kRead)
        claims_.push_back(connection.claims().Add(staged.array, released));
    }
    FERRY_RETURN_IF_ERROR(area.CopyIn(task));
  }
  return absl::OkStatus();
}

absl::Status Staging::Finish() {
  for (auto& [gpu, area] : areas_) FERRY_RETURN_IF_ERROR(area.Finish());
  return absl::OkStatus();
}

}  // namespace ferry::internal
