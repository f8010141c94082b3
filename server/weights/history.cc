#include "server/weights/history.h"

#include <algorithm>

#include "core/text.h"
#include "server/runtime/log.h"

namespace ferry::server {
namespace {

constexpr std::chrono::seconds kPauseAfterFailedSave(2);

}  // namespace

std::optional<int> History::Version::IndexOf(uint64_t member_id) const {
  const auto found = std::ranges::find(manifest.holders(), member_id, &v1::Member::id);
  if (found == manifest.holders().end()) return std::nullopt;
  return found - manifest.holders().begin();
}

v1::VersionInfo History::Version::Describe() const {
  v1::VersionInfo info = manifest.info();
  if (!absences.empty()) info.set_unavailable_reason(absences.begin()->second);
  info.set_on_disk(is_on_disk());
  return info;
}

// Each holder hears of the commit and of what it retires at once, so that its trainer finds the
// room free when its wait ends.
void History::Add(const v1::Manifest& committed) {
  versions_[committed.info().serial()] = {committed,
                                          std::vector(committed.holders_size(), Disk::kLacksIt)};
  News news;
  for (const v1::Member& holder : committed.holders()) {
    *NewsFor(holder, news).mutable_committed() = committed;
  }
  Review(std::move(news));
}

bool History::ConfirmIfCommitted(const v1::ShardOffer& offer) {
  for (auto& [serial, version] : versions_) {
    const auto& shards = version.manifest.shards();
    if (offer.rank() >= shards.size() || shards[offer.rank()].id() != offer.shard_id()) continue;
    // Whatever it was told to write, it has not heard.
    const int holder = shards[offer.rank()].holder();
    version.unheard.erase(holder);
    if (version.absences.erase(holder) > 0) version.disks[holder] = Disk::kLacksIt;
    News news;
    *NewsFor(offer.holder(), news).mutable_committed() = version.manifest;
    Review(std::move(news));
    return true;
  }
  return false;
}

void History::Restore(const v1::Manifest& manifest, int holder, bool on_disk) {
  const v1::VersionInfo& info = manifest.info();
  auto known = versions_.find(info.serial());
  if (known == versions_.end() && manifest.coordinator_id() != coordinator_id_ &&
      !dropped_.contains(info.id())) {
    Version version = {manifest, std::vector(manifest.holders_size(), Disk::kUnknown)};
    for (int i = 0; i < manifest.holders_size(); ++i) {
      version.unheard.insert(i);
      version.absences[i] =
          "node " + Quote(manifest.holders(i).name()) + " has not come back with it";
    }
    known = versions_.emplace(info.serial(), std::move(version)).first;
  }
  News news;
  if (known == versions_.end() || known->second.manifest.info().id() != info.id() ||
      known->second.manifest.holders_size() != manifest.holders_size()) {
    NewsFor(manifest.holders(holder), news).add_retired_version_ids(info.id());
  } else {
    Version& version = known->second;
    *version.manifest.mutable_holders(holder) = manifest.holders(holder);
    version.absences.erase(holder);
    version.unheard.erase(holder);
    version.disks[holder] = on_disk ? Disk::kHasIt : Disk::kLacksIt;
  }
  Review(std::move(news));
}

void History::OnDiskReport(const v1::CatalogRequest::DiskReport& report) {
  for (auto& [serial, version] : versions_) {
    const std::optional<int> holder = version.IndexOf(report.holder_id());
    if (version.manifest.info().id() != report.version_id() || !holder) continue;
    version.disks[*holder] = report.has_error() ? Disk::kLacksIt : Disk::kHasIt;
    if (!report.has_error()) {
      if (version.is_on_disk()) failed_serial_ = 0;
      continue;
    }
    const std::string why =
        absl::StrFormat("node %s: %s", Quote(version.manifest.holders(*holder).name()),
                        Printable(report.error().message(), 1000));
    if (report.is_lost()) version.absences[*holder] = why;
    if (std::exchange(failed_serial_, serial) == 0) {
      LogWarning("%s is not on disk: %s", name_.ToString(version.manifest.info().version()), why);
    }
    next_try_ = Clock::now() + kPauseAfterFailedSave;
  }
  Review({});
}

void History::OnHolderLost(const v1::Member& holder, const std::string& loss) {
  for (auto& [serial, version] : versions_) {
    const std::optional<int> index = version.IndexOf(holder.id());
    if (!index) continue;
    version.absences[*index] = loss;
    if (version.disks[*index] == Disk::kWriting) version.disks[*index] = Disk::kUnknown;
  }
  Review({});
}

History::Clock::time_point History::Retry(Clock::time_point now) {
  if (now >= next_try_) {
    next_try_ = Clock::time_point::max();
    Review({});
  }
  return next_try_;
}

v1::Verdict& History::NewsFor(const v1::Member& holder, News& news) const {
  return name_.WriteTo(news.try_emplace(holder.id(), holder, v1::Verdict()).first->second.second);
}

void History::Review(News news) {
  if (!versions_.empty()) {
    StartSaving(news);
    RetireOld(news);
  }
  for (const auto& [id, entry] : news) tell_(entry.first, entry.second);
}

void History::StartSaving(News& news) {
  Version* newest_whole = nullptr;
  for (auto& [serial, version] : versions_) {
    if (version.Any(Disk::kWriting)) return;
    if (version.absences.empty()) newest_whole = &version;
  }
  if (newest_whole == nullptr || !newest_whole->manifest.wants_saving()) return;
  const v1::Manifest& manifest = newest_whole->manifest;
  if (manifest.info().serial() == failed_serial_ && next_try_ != Clock::time_point::max()) return;
  for (int holder = 0; holder < manifest.holders_size(); ++holder) {
    if (newest_whole->disks[holder] == Disk::kHasIt) continue;
    newest_whole->disks[holder] = Disk::kWriting;
    NewsFor(manifest.holders(holder), news).set_save_version_id(manifest.info().id());
  }
}

void History::RetireOld(News& news) {
  auto oldest_kept = versions_.end();
  for (int wanted = std::max(versions_.rbegin()->second.manifest.keep(), 1);
       wanted > 0 && oldest_kept != versions_.begin();) {
    if ((--oldest_kept)->second.absences.empty()) --wanted;
  }
  uint64_t newest_on_disk = 0;
  for (const auto& [serial, version] : versions_) {
    if (version.is_on_disk()) newest_on_disk = serial;
  }
  for (auto next = versions_.begin(); next != oldest_kept;) {
    const auto old = next++;
    const Version& version = old->second;
    const v1::Manifest& manifest = version.manifest;
    const bool stays = old->first >= newest_on_disk && !version.Any(Disk::kLacksIt);
    for (int holder = 0; holder < manifest.holders_size(); ++holder) {
      if (version.absences.contains(holder)) continue;
      v1::Verdict& verdict = NewsFor(manifest.holders(holder), news);
      stays ? verdict.add_shelved_version_ids(manifest.info().id())
            : verdict.add_retired_version_ids(manifest.info().id());
    }
    if (!stays) versions_.erase(old);
  }
}

std::vector<v1::VersionInfo> History::Drop(std::optional<int64_t> label) {
  std::vector<v1::VersionInfo> dropped = List();
  std::erase_if(dropped,
                [&](const v1::VersionInfo& info) { return label && info.version() != *label; });
  for (const v1::VersionInfo& info : dropped) {
    if (!info.unavailable_reason().empty()) dropped_.insert(info.id());
    versions_.erase(info.serial());
  }
  Review({});
  return dropped;
}

std::vector<v1::VersionInfo> History::List() const {
  std::vector<v1::VersionInfo> infos;
  for (const auto& [serial, version] : versions_) infos.push_back(version.Describe());
  return infos;
}

History::Match History::Find(const v1::CatalogRequest::Find& request) const {
  Match match;
  for (auto next = versions_.rbegin(); next != versions_.rend() && !match.is_usable; ++next) {
    const Version& version = next->second;
    if (!Matches(version.manifest.info(), request.selector())) continue;
    match.is_usable = version.absences.empty() ||
                      std::ranges::count(request.copied_ids(), version.manifest.info().id()) > 0;
    match.newer_may_return |= !match.is_usable && version.absences.size() == version.unheard.size();
    if (match.manifest && !match.is_usable) continue;
    *match.manifest.emplace(version.manifest).mutable_info() = version.Describe();
  }
  return match;
}

const v1::VersionInfo* History::newest() const {
  return versions_.empty() ? nullptr : &versions_.rbegin()->second.manifest.info();
}

}  // namespace ferry::server
