#include "server/weights/catalog/committed_versions.h"

#include <algorithm>
#include <ranges>

#include "core/limits.h"
#include "core/text.h"
#include "server/cluster/fan_out.h"
#include "server/runtime/log.h"
#include "server/weights/common/mark_log.h"

namespace ferry::server {
namespace {

constexpr std::chrono::seconds kPauseAfterFailedSave(2);

bool IsWellFormed(const v1::Manifest& manifest) {
  return !manifest.shards().empty() && manifest.shards_size() <= kMaxRanks &&
         std::ranges::all_of(manifest.shards(), [&](const v1::Manifest::Shard& shard) {
           return shard.holder() >= 0 && shard.holder() < manifest.holders_size();
         });
}

bool HasSameShards(const v1::Manifest& first, const v1::Manifest& second) {
  const auto place = [](const v1::Manifest::Shard& shard) {
    return std::pair(IdOf(shard), shard.holder());
  };
  return std::ranges::equal(first.shards(), second.shards(), {}, place, place);
}

}  // namespace

const CommittedVersion* CommittedVersions::newest() const {
  return versions_.empty() ? nullptr : &versions_.rbegin()->second;
}

const CommittedVersion* CommittedVersions::Get(VersionId version_id) const {
  return Has(version_id) ? &versions_.at(positions_.at(version_id)) : nullptr;
}

CommittedVersion& CommittedVersions::Insert(CommittedVersion version) {
  version.ApplyMarks(marks_);
  const Position position = PositionOf(version.manifest());
  if (position.is_of_this_coordinator) {
    first_own_serial_ = std::min(first_own_serial_, position.serial);
  }
  positions_[position.id] = position;
  highest_label_ = std::max(highest_label_, version.info().version());
  CommittedVersion& added = versions_.try_emplace(position, std::move(version)).first->second;
  // A rollback is no step of a run, so only first commits abandon each other.
  const Position first = PositionOf(added.first_manifest());
  for (auto& [place, other] : versions_) {
    if (place == position) continue;
    const bool is_earlier = PositionOf(other.first_manifest()) < first;
    CommittedVersion& earlier = is_earlier ? other : added;
    const CommittedVersion& later = is_earlier ? added : other;
    earlier.is_abandoned |=
        Abandons(RunKeyOf(later.manifest()), later.info().version(), earlier.manifest());
  }
  for (const auto& [run_key, lowest] : lowest_labels_) {
    added.is_abandoned |=
        first < lowest.second && Abandons(run_key, lowest.first, added.manifest());
  }
  const std::pair own(added.info().version(), first);
  auto& lowest =
      lowest_labels_.try_emplace(std::string(RunKeyOf(added.manifest())), own).first->second;
  lowest = std::min(lowest, own);
  if (constexpr size_t kMostRuns = 1024; lowest_labels_.size() > kMostRuns) {
    lowest_labels_.erase(std::ranges::min_element(
        lowest_labels_, {}, [](const auto& entry) { return entry.second.second; }));
  }
  return added;
}

CommittedVersions::Versions::iterator CommittedVersions::Erase(Versions::iterator version) {
  positions_.erase(version->first.id);
  return versions_.erase(version);
}

void CommittedVersions::SetMarks(std::vector<v1::Mark> marks, Instant now) {
  marks_ = std::move(marks);
  std::vector<Position> rolled_back;
  for (auto& [position, version] : versions_) {
    version.ApplyMarks(marks_);
    if (PositionOf(version.manifest()) != position) rolled_back.push_back(position);
  }
  for (const Position& position : rolled_back) {
    Insert(std::move(versions_.extract(position).mapped()));
  }
  Review({}, now);
}

std::vector<const v1::Mark*> CommittedVersions::MarksOfTag(const std::string& tag) const {
  std::vector<const v1::Mark*> marks;
  for (const v1::Mark& mark : marks_) {
    if (mark.tag() == tag) marks.push_back(&mark);
  }
  std::ranges::sort(marks, std::greater(), [&](const v1::Mark* mark) {
    return PositionOf(MemberId{mark->coordinator_id()}, mark->serial(), IdOf(*mark));
  });
  return marks;
}

// With its own `keep` and runs, an old version would evict too many, or fence the trainer.
void CommittedVersions::DescribeRollback(v1::Mark& mark) const {
  mark.set_keep(keep());
  *mark.mutable_runs() = versions_.rbegin()->second.runs();
  for (const auto& [id, position] : positions_) {
    if (id != IdOf(mark)) mark.add_follows(Raw(id));
  }
}

void CommittedVersions::AwaitDisk(VersionId version_id, Instant until, Instant now) {
  if (!Has(version_id)) return;
  CommittedVersion& version = versions_.at(positions_.at(version_id));
  if (!version.OutcomeOfSaving()) version.awaited_until = std::max(version.awaited_until, until);
  Review({}, now);
}

// One update tells a holder both of the commit and of the versions that it evicts, so the memory is
// already free when the trainer's wait returns.
void CommittedVersions::Commit(v1::Manifest manifest, std::shared_ptr<const void> layout,
                               Instant now) {
  for (auto& [position, earlier] : versions_) {
    manifest.add_follows(Raw(position.id));
    // Shelve the version again if need be: a fetch may have read it back into memory.
    for (auto& [id, holding] : earlier.holdings()) holding.is_shelved = false;
  }
  CommittedVersion& version =
      Insert(CommittedVersion(std::make_shared<v1::Manifest>(std::move(manifest))));
  version.layout = std::move(layout);
  Updates updates;
  for (int part = 0; const v1::Member& holder : version.manifest().holders()) {
    *updates[IdOf(holder)].mutable_committed() =
        HearsFromCoordinator(part) ? version.manifest() : BriefOf(version.manifest());
    version.Hold(part++, holder, v1::DISK_STATE_NONE);
  }
  Review(std::move(updates), now);
}

bool CommittedVersions::ConfirmIfCommitted(const v1::ShardOffer& offer, const v1::Member& holder,
                                           Instant now) {
  for (auto& [position, version] : versions_) {
    const auto& shards = version.manifest().shards();
    if (offer.rank() >= shards.size() || IdOf(shards[offer.rank()]) != IdOf(offer)) continue;
    if (!version.holdings().contains(IdOf(holder))) {
      version.Hold(shards[offer.rank()].holder(), holder, v1::DISK_STATE_NONE);
    }
    Updates updates;
    *updates[IdOf(holder)].mutable_committed() = version.first_manifest();
    Review(std::move(updates), now);
    return true;
  }
  return false;
}

absl::Status CommittedVersions::OnReport(const v1::CatalogRequest::Report& report,
                                         const v1::Member& holder, Instant now) {
  const v1::Manifest& told = report.manifest();
  if (report.has_manifest() && (!IsWellFormed(told) || IdOf(told) != IdOf(report))) {
    return InvalidArgument("the manifest is malformed");
  }
  if (!Has(IdOf(report))) {
    if (!report.has_manifest() || report.is_gone()) return absl::OkStatus();
    Insert(CommittedVersion(std::make_shared<v1::Manifest>(told)));
  }
  CommittedVersion& version = versions_.at(positions_.at(IdOf(report)));
  if (report.holder() < 0 || report.holder() >= version.manifest().holders_size() ||
      (report.has_manifest() && !HasSameShards(told, version.manifest()))) {
    return InvalidArgument("the report does not fit the version that has its id");
  }

  const std::string why = absl::StrFormat("node %s: %s", Quote(holder.name()),
                                          Printable(report.error().message(), 1000));
  version.Hold(report.holder(), holder, report.disk());
  if (report.is_gone()) version.Release(IdOf(holder), why, report.disk(), /*may_return=*/false);
  if (report.has_error()) {
    if (!std::exchange(is_saving_failing_, true)) {
      LogWarning("%s is not on disk: %s", name_.ToString(version.info().version()), why);
    }
    version.next_save = now + kPauseAfterFailedSave;
    const bool has_no_disk = absl::IsFailedPrecondition(FromProto(report.error()));
    version.save_error =
        has_no_disk ? absl::InvalidArgumentError(why) : absl::UnavailableError(why);
  } else if (is_saving_failing_ && version.Describe().on_disk()) {
    is_saving_failing_ = false;
  }
  Review({}, now);
  return absl::OkStatus();
}

void CommittedVersions::OnCached(VersionId version_id, const v1::Member& member) {
  if (Has(version_id)) versions_.at(positions_.at(version_id)).NoteCache(member);
}

void CommittedVersions::OnRunAdvanced(absl::string_view run_key, int64_t label) {
  for (auto& [position, version] : versions_) {
    version.is_abandoned |= Abandons(run_key, label, version.manifest());
  }
}

void CommittedVersions::OnMemberLost(const Loss& loss, Instant now) {
  for (auto& [position, version] : versions_) {
    version.ForgetCache(loss.member_id);
    const auto holding = version.holdings().find(loss.member_id);
    if (holding == version.holdings().end()) continue;
    v1::DiskState disk = holding->second.disk;
    // A daemon saves its parts as it shuts down, so its disk may have more than it reported.
    if (disk < v1::DISK_STATE_UNVERIFIED) {
      disk = loss.has_state_dir ? v1::DISK_STATE_UNKNOWN : v1::DISK_STATE_NONE;
    }
    version.Release(loss.member_id, loss.reason, disk, loss.has_state_dir || loss.may_be_alive);
  }
  Review({}, now);
}

Instant CommittedVersions::Tick(Instant now) {
  if (now >= next_review_) Review({}, now);
  return next_review_;
}

std::vector<CommittedVersion> CommittedVersions::Remove(
    absl::FunctionRef<bool(const v1::Manifest&)> is_meant, Instant now) {
  std::vector<CommittedVersion> removed;
  for (auto next = versions_.begin(); next != versions_.end();) {
    const auto version = next++;
    if (!is_meant(version->second.manifest())) continue;
    removed.push_back(std::move(version->second));
    Erase(version);
  }
  Review({}, now);
  return removed;
}

void CommittedVersions::Review(Updates updates, Instant now) {
  next_review_ = kNever;
  if (!versions_.empty()) {
    LetGo(updates, now);
    StartSaving(updates, now);
  }
  for (auto& [member_id, update] : updates) tell_(member_id, std::move(name_.WriteTo(update)));
}

// Skips a `keep` of 0: a guest publish may commit before the trainer's versions are reported.
int CommittedVersions::keep() const {
  for (const CommittedVersion& version : versions_ | std::views::values | std::views::reverse) {
    if (version.manifest().keep() > 0) return version.manifest().keep();
  }
  return kDefaultKeep;
}

void CommittedVersions::StartSaving(Updates& updates, Instant now) {
  const auto all = versions_ | std::views::values | std::views::reverse;
  if (std::ranges::any_of(all, &CommittedVersion::IsBeingWritten)) return;
  const auto can_be_saved = [](const CommittedVersion& version) {
    return version.manifest().wants_saving() && version.CanBeStored();
  };
  // First, or a trainer that is faster than the disks would keep them waiting for ever.
  for (CommittedVersion& version : all) {
    if (version.IsPinned(now) && can_be_saved(version) && Save(version, updates, now)) return;
  }
  int wanted = keep();
  bool has_stored_one = false;
  for (CommittedVersion& version : all) {
    if (wanted == 0) return;
    if (version.IsWhole()) --wanted;
    if (!can_be_saved(version)) continue;
    // While the newest version cannot be saved, older ones must not take the remaining disk space.
    has_stored_one |= version.MayBeStored();
    if (Save(version, updates, now) || !has_stored_one) return;
  }
}

// False if no holder has anything to write now.
bool CommittedVersions::Save(CommittedVersion& version, Updates& updates, Instant now) {
  bool has_started = false;
  for (auto& [member_id, holding] : version.holdings()) {
    if (holding.disk != v1::DISK_STATE_NONE || holding.is_shelved) continue;
    if (now < version.next_save) {
      next_review_ = std::min(next_review_, version.next_save);
      continue;
    }
    holding.disk = v1::DISK_STATE_WRITING;
    updates[member_id].set_save_version_id(version.info().id());
    version.save_error = absl::OkStatus();
    has_started = true;
  }
  return has_started;
}

void CommittedVersions::LetGo(Updates& updates, Instant now) {
  std::vector<const CommittedVersion*> whole;  // The whole versions newer than `version`.
  for (auto next = versions_.end(); next != versions_.begin();) {
    const auto old = --next;
    CommittedVersion& version = old->second;
    const auto has_enough = [&](auto counts) {
      return std::ssize(whole) >= keep() && std::ranges::count_if(whole, counts) >= keep();
    };
    const bool leaves_memory = has_enough([&](const CommittedVersion* later) {
      const MemberId its_coordinator = CoordinatorOf(later->manifest());
      return its_coordinator == coordinator_id_ ||
             its_coordinator == CoordinatorOf(version.manifest()) || later->Follows(version);
    });
    const bool is_pinned = version.IsPinned(now);
    if (now < version.awaited_until) next_review_ = std::min(next_review_, version.awaited_until);
    const bool is_discarded = leaves_memory && !is_pinned && !version.MayBeStored();
    const bool is_replaced =
        leaves_memory && !is_pinned && !is_discarded &&
        has_enough([&](const CommittedVersion* later) {
          return later->IsVerified() && !later->IsBeingWritten() && later->Follows(version);
        });
    for (auto& [member_id, holding] : version.holdings()) {
      if (is_discarded) {
        updates[member_id].add_discarded_version_ids(Raw(old->first.id));
      } else if (is_replaced) {
        updates[member_id].add_replaced_version_ids(Raw(old->first.id));
      } else if (leaves_memory && (!is_pinned || holding.disk >= v1::DISK_STATE_UNVERIFIED) &&
                 !std::exchange(holding.is_shelved, true)) {
        updates[member_id].add_shelved_version_ids(Raw(old->first.id));
      }
    }
    if (is_discarded || is_replaced) {
      next = Erase(old);
    } else if (version.IsWhole()) {
      whole.push_back(&version);
    }
  }
}

std::optional<CommittedVersions::Position> CommittedVersions::NewestOnlyCached(
    const Query& query) const {
  const v1::VersionSelector& selector = query.request.selector();
  std::optional<Position> newest;
  for (const v1::CatalogRequest::Find::CachedVersion& cached : query.request.cached()) {
    const VersionId id{cached.id()};
    if (selector.whole() || Has(id) || !Selects(selector, id, cached.version(), cached.serial()) ||
        std::ranges::count(query.request.failed_attempt_ids(), cached.id()) > 0 ||
        query.drops.Lists(id) || query.drops.Covers(name_, cached.version(), cached.serial()) ||
        (query.current_run && !query.current_run->empty() &&
         cached.run_key() != *query.current_run)) {
      continue;
    }
    const Position position = PositionOf(MemberId{cached.coordinator_id()}, cached.serial(), id);
    newest = std::max(newest.value_or(position), position);
  }
  return newest;
}

CommittedVersions::Match CommittedVersions::Find(const Query& query) const {
  const v1::VersionSelector& selector = query.request.selector();
  std::optional<Position> only_cached = NewestOnlyCached(query);
  // The reader's serial may be that of an evicted version of this coordinator. Versions of earlier
  // coordinators are older than that version, whatever their serials.
  const Position seen = {selector.newer_than() >= first_own_serial_, selector.newer_than()};
  if (only_cached < seen) only_cached.reset();
  Match match;
  for (const auto& [position, version] : versions_ | std::views::reverse) {
    if (only_cached > position || seen > position) break;
    if (!Selects(selector, version.info()) || (query.current_run && version.is_abandoned)) continue;
    const v1::Found& found = version.ToFound();
    const bool is_whole = found.manifest().info().unavailable_reason().empty();
    const bool is_cached = std::ranges::count(query.request.cached(), Raw(position.id),
                                              &v1::CatalogRequest::Find::CachedVersion::id) > 0;
    if ((is_whole || (!selector.whole() && (is_cached || version.HasAnySource()))) &&
        std::ranges::count(query.request.failed_attempt_ids(), found.attempt_id()) == 0) {
      match.found = found;
      // A daemon that has yet to reconnect may have a later run's version that abandons this one.
      match.newer_may_return |= WaitsForLabel(selector) && !position.is_of_this_coordinator;
      match.newer_may_return |= std::ranges::any_of(marks_, [&](const v1::Mark& mark) {
        return IsRollback(mark) && mark.serial() > position.serial && !Has(IdOf(mark));
      });
      return match;
    }
    if (is_whole) continue;
    match.newer_may_return |= version.MayBecomeWhole();
    match.unavailable.Update(LacksShardError(name_, found.manifest().info()));
  }
  if (!only_cached) return match;
  v1::Found& found = match.found.emplace();
  found.mutable_manifest()->mutable_info()->set_id(Raw(only_cached->id));
  found.set_is_only_cached(true);
  found.set_attempt_id(Raw(only_cached->id));
  match.newer_may_return |= !only_cached->is_of_this_coordinator;
  return match;
}

}  // namespace ferry::server
