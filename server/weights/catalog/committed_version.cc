#include "server/weights/catalog/committed_version.h"

#include <algorithm>
#include <set>

#include "core/text.h"
#include "kernels/checksum/checksum.h"
#include "server/weights/common/mark_log.h"

namespace ferry::server {
namespace {

// Bounded, since a reader asks every listed cache what it has.
constexpr size_t kMostCaches = 64;

}  // namespace

CommittedVersion::CommittedVersion(ManifestPointer manifest)
    : manifest_(std::move(manifest)), first_manifest_(manifest_), runs_(manifest_->runs()) {
  std::map<uint64_t, std::set<int>> by_layout;
  for (const v1::Manifest::Shard& shard : manifest_->shards()) {
    by_layout[shard.layout_id()].insert(shard.holder());
  }
  std::set<std::vector<int>> distinct;
  for (const auto& [layout, parts] : by_layout) distinct.emplace(parts.begin(), parts.end());
  replica_sets_.assign(distinct.begin(), distinct.end());
  for (const v1::Member& holder : manifest_->holders()) {
    parts_.push_back(
        {.absence = "node " + Quote(holder.name()) + " has not come back with it",
         .disk = manifest_->wants_saving() ? v1::DISK_STATE_UNKNOWN : v1::DISK_STATE_NONE});
  }
  v1::Manifest only_shards;
  *only_shards.mutable_shards() = manifest_->shards();
  packed_shards_ = only_shards.SerializeAsString();
}

bool CommittedVersion::Follows(const CommittedVersion& other) const {
  return std::ranges::count(manifest_->follows(), other.info().id()) > 0;
}

void CommittedVersion::ApplyMarks(const std::vector<v1::Mark>& marks) {
  found_.reset();
  manifest_ = WithRollback(manifest_, marks);
  tags_.clear();
  for (const v1::Mark& mark : marks) {
    if (IdOf(mark) != IdOf(info())) continue;
    if (!IsRollback(mark)) tags_.insert(mark.tag());
    if (mark.serial() == info().serial()) runs_ = mark.runs();
  }
}

void CommittedVersion::Hold(int part, const v1::Member& member, v1::DiskState disk) {
  const auto [holding, is_new] = holdings_.try_emplace(IdOf(member), part, member);
  found_.reset();
  holding->second.disk = disk;
  if (is_new) parts_[part].member_ids.push_back(IdOf(member));
  parts_[part].is_unheard = false;
}

void CommittedVersion::Release(MemberId member_id, const std::string& reason, v1::DiskState disk,
                               bool may_return) {
  const auto holding = holdings_.extract(member_id);
  if (!holding) return;
  found_.reset();
  Part& part = parts_[holding.mapped().part];
  std::erase(part.member_ids, member_id);
  part.absence = reason;
  part.disk = disk;
  part.may_return = may_return;
}

void CommittedVersion::NoteCache(const v1::Member& member) {
  if (caches_.size() < kMostCaches && caches_.emplace(IdOf(member), member).second) found_.reset();
}

void CommittedVersion::ForgetCache(MemberId member_id) {
  if (caches_.erase(member_id) > 0) found_.reset();
}

v1::DiskState CommittedVersion::DiskOf(const Part& part) const {
  v1::DiskState best = part.member_ids.empty() ? part.disk : v1::DISK_STATE_NONE;
  for (const MemberId id : part.member_ids) best = std::max(best, holdings_.at(id).disk);
  return best;
}

bool CommittedVersion::IsCoveredBy(absl::FunctionRef<bool(const Part&)> counts) const {
  return std::ranges::all_of(replica_sets_, [&](const std::vector<int>& replicas) {
    return std::ranges::any_of(replicas, [&](int part) { return counts(parts_[part]); });
  });
}

bool CommittedVersion::IsWhole() const {
  return IsCoveredBy([](const Part& part) { return !part.member_ids.empty(); });
}

bool CommittedVersion::MayBecomeWhole() const {
  return IsCoveredBy([](const Part& part) { return !part.member_ids.empty() || part.is_unheard; });
}

bool CommittedVersion::IsBeingWritten() const {
  return std::ranges::any_of(
      holdings_, [](const auto& entry) { return entry.second.disk == v1::DISK_STATE_WRITING; });
}

bool CommittedVersion::IsVerified() const {
  return IsCoveredBy([&](const Part& part) {
    return !part.member_ids.empty() && DiskOf(part) == v1::DISK_STATE_VERIFIED;
  });
}

bool CommittedVersion::MayBeStored() const {
  return IsCoveredBy([&](const Part& part) { return DiskOf(part) != v1::DISK_STATE_NONE; });
}

bool CommittedVersion::CanBeStored() const {
  return IsCoveredBy([](const Part& part) {
    return !part.member_ids.empty() || part.disk >= v1::DISK_STATE_UNVERIFIED;
  });
}

std::optional<absl::Status> CommittedVersion::OutcomeOfSaving() const {
  if (!manifest_->wants_saving()) {
    return InvalidArgument("node %s has no --state_dir; start the daemons with one",
                           Quote(manifest_->holders(0).name()));
  }
  const bool is_due =
      save_error.ok() && CanBeStored() && std::ranges::any_of(holdings_, [](const auto& entry) {
        return entry.second.disk == v1::DISK_STATE_NONE && !entry.second.is_shelved;
      });
  if (is_due || IsBeingWritten()) return std::nullopt;
  if (IsCoveredBy([&](const Part& part) { return DiskOf(part) >= v1::DISK_STATE_UNVERIFIED; })) {
    return absl::OkStatus();
  }
  if (!save_error.ok()) return save_error;
  return absl::UnavailableError(IsWhole() ? "it was retired before it was saved"
                                          : UnavailableReason());
}

std::vector<std::string> CommittedVersion::AwaitedNodes() const {
  std::vector<std::string> names;
  for (int index = 0; const Part& part : parts_) {
    const std::string& name = manifest_->holders(index++).name();
    if (part.member_ids.empty() && part.may_return) names.push_back(name);
  }
  return names;
}

std::string CommittedVersion::UnavailableReason() const {
  for (const std::vector<int>& replicas : replica_sets_) {
    const auto is_absent = [&](int part) { return parts_[part].member_ids.empty(); };
    if (std::ranges::all_of(replicas, is_absent)) return parts_[replicas[0]].absence;
  }
  return "";
}

v1::VersionInfo CommittedVersion::Describe() const {
  v1::VersionInfo described = info();
  described.set_unavailable_reason(UnavailableReason());
  described.mutable_tags()->Assign(tags_.begin(), tags_.end());
  described.set_on_disk(std::ranges::all_of(
      parts_, [&](const Part& part) { return DiskOf(part) >= v1::DISK_STATE_UNVERIFIED; }));
  return described;
}

uint64_t CommittedVersion::AttemptId() const {
  std::vector<uint64_t> ids = {info().id(), IsWhole() ? 0 : caches_.size()};
  for (const auto& [id, holding] : holdings_) ids.push_back(Raw(id));
  return ChecksumOfValues<uint64_t>(ids);
}

const v1::Found& CommittedVersion::ToFound() const {
  return found_ ? *found_ : found_.emplace(MakeFound());
}

v1::Found CommittedVersion::MakeFound() const {
  v1::Found found;
  v1::Manifest& manifest = *found.mutable_manifest();
  *manifest.mutable_info() = Describe();
  manifest.set_keep(manifest_->keep());
  manifest.set_coordinator_id(manifest_->coordinator_id());
  manifest.set_wants_saving(manifest_->wants_saving());
  *manifest.mutable_runs() = manifest_->runs();
  v1::Manifest only_holders;
  for (int index = 0; const Part& part : parts_) {
    if (part.member_ids.empty()) {
      found.add_absent_holders(index);
      if (part.may_return) found.set_awaits_a_holder(true);
    }
    *only_holders.add_holders() = part.member_ids.empty()
                                      ? manifest_->holders(index)
                                      : holdings_.at(part.member_ids.back()).member;
    ++index;
  }
  found.set_packed_placement(only_holders.SerializeAsString() + packed_shards_);
  for (const auto& [id, member] : caches_) *found.add_caches() = member;
  found.set_attempt_id(AttemptId());
  return found;
}

bool CommittedVersion::NamesHolder(MemberId member_id) const {
  return holdings_.contains(member_id) ||
         std::ranges::any_of(ToFound().absent_holders(),
                             [&](int part) { return IdOf(manifest_->holders(part)) == member_id; });
}

}  // namespace ferry::server
