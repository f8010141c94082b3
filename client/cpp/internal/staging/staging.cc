#include "client/cpp/internal/staging/staging.h"

#include <algorithm>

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

void Staging::Add(const Parts& parts, Use use, v1::Parts& proto) {
  if (parts.whole) Add(*parts.whole, use, *proto.mutable_tensor());
  proto.mutable_splits()->Add(parts.splits.begin(), parts.splits.end());
  for (const Operand& part : parts.list) Add(part, use, *proto.add_list());
}

absl::Status Staging::CheckOutputsApart() {
  std::vector<std::pair<Extent, const Array*>> outputs;
  for (auto& [gpu, area] : areas_) {
    for (const StagingArea::Staged& staged : area.staged()) {
      if (staged.use != Use::kRead) outputs.emplace_back(ExtentOf(staged.array), &staged.array);
    }
  }
  std::ranges::sort(outputs, {}, [](const auto& output) { return output.first.begin; });
  for (auto low = outputs.begin(); low != outputs.end(); ++low) {
    for (auto high = low + 1; high != outputs.end() && high->first.begin < low->first.end; ++high) {
      if (!Overlap(*low->second, *high->second)) continue;
      return InvalidArgument("the outputs %s and %s overlap; give each its own memory",
                             low->second->ToString(), high->second->ToString());
    }
  }
  return absl::OkStatus();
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
