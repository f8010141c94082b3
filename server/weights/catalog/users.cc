#include "server/weights/catalog/users.h"

#include <algorithm>
#include <utility>

#include "server/cluster/fan_out.h"

namespace ferry::server {

void Users::Add(const ModelName& name, const v1::Member& member) {
  if (IdOf(member) == own_id_) return;
  Model& model = models_[name];
  model.keeper_ids.insert(own_id_);
  const auto [added, is_new] = model.entries.try_emplace(IdOf(member));
  if (!is_new && added->second.user.silent_after() == 0) return;
  const uint64_t has_files_since = std::exchange(added->second, {}).user.has_files_since();
  v1::ModelUser& user = name.WriteTo(added->second.user);
  user.set_has_files_since(has_files_since);
  user.set_id(member.id());
  user.set_name(member.name());
  user.set_address(member.address());
  Announce(model, user);
}

void Users::AddSilent(const v1::ModelUser& user) {
  Model& model = models_[ModelName::Of(user)];
  model.keeper_ids.insert(own_id_);
  Entry& entry = model.entries[IdOf(user)];
  if (entry.user.silent_after() >= user.silent_after()) return;
  entry = {user};
  Announce(model, user);
  BoundSilent(model);
}

// Forgets the oldest silent user, or nodes that are removed for good would pile up.
void Users::BoundSilent(Model& model) {
  constexpr size_t kMostSilent = 1024;
  std::multimap<uint64_t, MemberId> by_age;
  for (const auto& [id, entry] : model.entries) {
    if (entry.user.silent_after() != 0) by_age.emplace(entry.user.silent_after(), id);
  }
  if (by_age.size() > kMostSilent) Remove(model, by_age.begin()->second);
}

void Users::NoteFiles(const ModelName& name, MemberId member_id, uint64_t serial) {
  const auto model = models_.find(name);
  if (model == models_.end() || !model->second.entries.contains(member_id)) return;
  v1::ModelUser& user = model->second.entries.at(member_id).user;
  if (user.has_files_since() != 0) return;
  user.set_has_files_since(serial);
  Announce(model->second, user);
  for (const v1::ModelUser& earlier : Of(name)) {
    if (earlier.has_exited() && earlier.name() == user.name()) Remove(model->second, IdOf(earlier));
  }
}

void Users::ForgetFiles(const ModelName& name) {
  for (const v1::ModelUser& user : Of(name)) {
    Model& model = models_.at(name);
    if (user.has_exited()) {
      Remove(model, IdOf(user));
    } else if (user.has_files_since() != 0) {
      v1::ModelUser& kept = model.entries.at(IdOf(user)).user;
      kept.clear_has_files_since();
      Announce(model, kept);
    }
  }
}

void Users::AddKeeper(const ModelName& name, MemberId keeper_id) {
  // Add() makes our own daemon a keeper when the model gets its first user.
  if (keeper_id != own_id_) AddKeeper(models_[name], keeper_id);
}

void Users::AddHolder(const ModelName& name, MemberId holder_id) {
  if (holder_id == own_id_) return;
  Model& model = models_[name];
  if (!model.keeper_ids.contains(holder_id)) model.spare_ids.insert(holder_id);
  FillKeepers(model);
}

void Users::FillKeepers(Model& model) {
  while (!model.spare_ids.empty() &&
         model.keeper_ids.size() - model.keeper_ids.count(own_id_) < kFanOut) {
    AddKeeper(model, *model.spare_ids.begin());
  }
}

void Users::AddKeeper(Model& model, MemberId keeper_id) {
  model.spare_ids.erase(keeper_id);
  if (!model.keeper_ids.insert(keeper_id).second) return;
  for (const auto& [id, entry] : model.entries) tell_(keeper_id, entry.user);
}

std::vector<v1::ModelUser> Users::Of(const ModelName& name) const {
  std::vector<v1::ModelUser> users;
  if (const auto model = models_.find(name); model != models_.end()) {
    for (const auto& [id, entry] : model->second.entries) users.push_back(entry.user);
  }
  return users;
}

void Users::Forget(const ModelName& name, MemberId member_id) {
  const auto model = models_.find(name);
  if (model == models_.end()) return;
  if (model->second.entries.contains(member_id)) Remove(model->second, member_id);
  if (model->second.entries.empty()) models_.erase(model);
}

Users::Memory Users::MemoryOf(const ModelName& name, MemberId member_id, const v1::Found& version,
                              absl::FunctionRef<bool(MemberId)> is_holder) const {
  if (member_id == own_id_) return Memory::kWill;
  const Model& model = models_.at(name);
  const Entry& entry = model.entries.at(member_id);
  // No holder can report a version that is only cached, so the next coordinator will not list it.
  if (entry.is_on_own_disk || version.is_only_cached()) return Memory::kWill;
  if (!entry.told.contains(own_id_)) return Memory::kSoon;
  const auto is_other_holder = [&](MemberId id) { return id != own_id_ && is_holder(id); };
  if (std::ranges::any_of(entry.told, is_other_holder)) return Memory::kWill;
  if (std::ranges::any_of(model.keeper_ids, is_other_holder)) return Memory::kSoon;
  return version.awaits_a_holder() ? Memory::kWillNot : Memory::kWill;
}

bool Users::OnTold(MemberId keeper_id, const v1::ModelUser& user, bool is_on_disk) {
  const auto model = models_.find(ModelName::Of(user));
  if (user.is_gone() || user.silent_after() != 0 || model == models_.end()) return false;
  const auto entry = model->second.entries.find(IdOf(user));
  if (entry == model->second.entries.end() || entry->second.is_on_own_disk) return false;
  entry->second.is_on_own_disk = keeper_id == own_id_ && is_on_disk;
  entry->second.told.insert(keeper_id);
  return true;
}

void Users::OnGreeted(const v1::Member& member) {
  for (auto& [name, model] : models_) {
    if (model.entries.contains(IdOf(member))) Add(name, member);
    std::vector<MemberId> earlier_ids;
    for (const auto& [id, entry] : model.entries) {
      if (entry.user.silent_after() != 0 && entry.user.name() == member.name()) {
        earlier_ids.push_back(id);
      }
    }
    for (const MemberId id : earlier_ids) OnExited(model, id);
  }
}

void Users::OnMemberLost(MemberId member_id, uint64_t silent_after,
                         absl::FunctionRef<int64_t(const ModelName&)> highest_label) {
  for (auto& [name, model] : models_) {
    model.keeper_ids.erase(member_id);
    model.spare_ids.erase(member_id);
    FillKeepers(model);
    const auto lost = model.entries.find(member_id);
    if (lost == model.entries.end()) continue;
    v1::ModelUser& user = lost->second.user;
    if (silent_after == 0) {
      OnExited(model, member_id);
    } else if (user.silent_after() == 0) {
      user.set_silent_after(silent_after);
      user.set_highest_label(highest_label(name));
      Announce(model, user);
      BoundSilent(model);
    }
  }
  std::erase_if(models_, [&](const auto& any) {
    const Model& model = any.second;
    return model.entries.empty() && model.keeper_ids.size() == model.keeper_ids.count(own_id_);
  });
}

void Users::Announce(Model& model, const v1::ModelUser& user) {
  for (const MemberId keeper_id : model.keeper_ids) tell_(keeper_id, user);
}

void Users::OnExited(Model& model, MemberId member_id) {
  if (!model.entries.contains(member_id)) return;
  v1::ModelUser& user = model.entries.at(member_id).user;
  if (user.has_files_since() == 0) return Remove(model, member_id);
  if (user.has_exited()) return;
  user.set_has_exited(true);
  user.set_silent_after(std::max(user.silent_after(), user.has_files_since()));
  Announce(model, user);
  BoundSilent(model);
}

void Users::Remove(Model& model, MemberId member_id) {
  v1::ModelUser user = model.entries.extract(member_id).mapped().user;
  user.set_is_gone(true);
  Announce(model, user);
}

}  // namespace ferry::server
