#include "server/weights/common/mark_log.h"

#include <algorithm>
#include <functional>
#include <ranges>

namespace ferry::server {

ManifestPointer WithRollback(ManifestPointer manifest, const std::vector<v1::Mark>& marks) {
  for (const v1::Mark& mark : marks | std::views::reverse) {
    if (mark.serial() <= manifest->info().serial()) break;
    if (!IsRollback(mark) || IdOf(mark) != IdOf(*manifest)) continue;
    const auto again = std::make_shared<v1::Manifest>(*manifest);
    again->mutable_info()->set_serial(mark.serial());
    again->set_coordinator_id(mark.coordinator_id());
    again->set_keep(mark.keep());
    *again->mutable_follows() = mark.follows();
    return again;
  }
  return manifest;
}

bool MarkLog::Add(const v1::Mark& mark) {
  const Key key = KeyOf(mark);
  if (removed_.contains(key)) return false;
  if (mark.removed_serial() != 0) {
    const bool held = holding_.erase(key) > 0;
    v1::Mark& removal = removed_[key] = mark;
    removal.clear_runs();
    removal.clear_follows();
    if (removed_.size() > kMostRemovals) {
      removed_.erase(std::ranges::min_element(
          removed_, {}, [](const auto& entry) { return entry.second.removed_serial(); }));
    }
    return held || removed_.contains(key);
  }
  if (!holding_.try_emplace(key, mark).second) return false;
  if (!IsRollback(mark)) return true;
  std::vector<v1::Mark> rollbacks = Of(ModelName::Of(mark));
  std::erase_if(rollbacks, std::not_fn(IsRollback));
  if (rollbacks.size() > kMostRollbacksOfAModel) holding_.erase(KeyOf(rollbacks.front()));
  return holding_.contains(key);
}

std::vector<v1::Mark> MarkLog::Of(const ModelName& name) const {
  std::vector<v1::Mark> marks;
  for (auto next = holding_.lower_bound({name, 0, {}});
       next != holding_.end() && std::get<ModelName>(next->first) == name; ++next) {
    marks.push_back(next->second);
  }
  return marks;
}

int MarkLog::tag_count() const {
  return static_cast<int>(
      std::ranges::count_if(holding_ | std::views::values, std::not_fn(IsRollback)));
}

void MarkLog::CopyTo(google::protobuf::RepeatedPtrField<v1::Mark>& marks) const {
  for (const auto* own : {&holding_, &removed_}) {
    for (const auto& [key, mark] : *own) *marks.Add() = mark;
  }
}

}  // namespace ferry::server
