#include "server/weights/common/drop_log.h"

#include <algorithm>

namespace ferry::server {

bool Covers(const v1::Drop& drop, const ModelName& name, int64_t label, uint64_t serial) {
  return serial < drop.serial() && (!drop.has_version() || drop.version() == label) &&
         (drop.only_serial() == 0 || drop.only_serial() == serial) && drop.model() == name.model &&
         drop.namespace_() == name.name_space;
}

bool DropLog::Add(const v1::Drop& drop) {
  BySerial& drops = drop.missed_a_holder() ? missed_a_holder_ : complete_;
  const auto [added, is_new] = drops.try_emplace({drop.serial(), ModelName::Of(drop)}, drop);
  if (!is_new) return false;
  ids_.insert(drop.version_ids().begin(), drop.version_ids().end());
  last_serial_ = std::max(last_serial_, drop.serial());
  if (drops.size() <= kCapacity) return true;

  const bool is_oldest = added == drops.begin();
  for (const uint64_t id : drops.begin()->second.version_ids()) ids_.erase(ids_.find(id));
  drops.erase(drops.begin());
  return !is_oldest;
}

bool DropLog::Covers(const ModelName& name, int64_t label, uint64_t serial) const {
  const auto any_later = [&](const BySerial& drops) {
    return std::any_of(drops.lower_bound({serial, {}}), drops.end(), [&](const auto& entry) {
      return server::Covers(entry.second, name, label, serial);
    });
  };
  return any_later(complete_) || any_later(missed_a_holder_);
}

void DropLog::CopyTo(google::protobuf::RepeatedPtrField<v1::Drop>& drops) const {
  for (const BySerial* own : {&complete_, &missed_a_holder_}) {
    for (const auto& [key, drop] : *own) *drops.Add() = drop;
  }
}

}  // namespace ferry::server
