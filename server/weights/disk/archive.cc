#include "server/weights/disk/archive.h"

#include <fcntl.h>
#include <sys/file.h>

#include <filesystem>

#include "server/runtime/log.h"

namespace ferry::server {

absl::StatusOr<Archive::Contents> Archive::Open(const std::string& state_dir) {
  std::error_code error;
  std::filesystem::create_directories(state_dir, error);
  UniqueFd lock(open(state_dir.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!lock.valid()) {
    return InvalidArgument("%s is no folder, and cannot be made one (%s); give another",
                           Quote(state_dir), error ? error.message() : strerror(errno));
  }
  // Some network file systems cannot lock a folder, which is no reason to refuse them.
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    return InvalidArgument("another daemon is using %s; give each daemon its own",
                           Quote(state_dir));
  }
  state_dir_ = state_dir;
  lock_ = std::move(lock);
  FERRY_ASSIGN_OR_RETURN(pool_, memory_.NewPool(DeviceId(), Protection::kWritable));
  pool_->Close();  // Frees each arena once it is empty, since none would be reused.

  FERRY_ASSIGN_OR_RETURN(const std::vector<std::string> paths, ListVersionFolders(state_dir));
  Contents found;
  absl::StatusOr<v1::StoredMarks> marks = ReadMarks(state_dir);
  if (!marks.ok()) {
    return InvalidArgument(
        "%s; without it tagged versions would be erased, so copy it from another node's "
        "--state_dir, or remove it to give up the tags",
        marks.status().message());
  }
  found.marks = *std::move(marks);
  if (absl::StatusOr<v1::StoredDrops> drops = ReadDrops(state_dir); drops.ok()) {
    found.drops = *std::move(drops);
  } else {
    unreadable_drops_ = drops.status();
    NoteProblem(absl::StrFormat("%s; until it is restored or removed, drops are not recorded here",
                                drops.status().message()),
                "file_damaged");
  }
  for (const std::string& path : paths) {
    found.last_serial = std::max(found.last_serial, VersionFolder::SerialIn(path));
    absl::StatusOr<VersionFolder> folder = VersionFolder::Open(path, layouts_);
    if (!folder.ok()) {
      NoteDamage(path, folder.status()).IgnoreError();
      continue;
    }
    const v1::StoredVersion& stored = found.versions.emplace_back(folder->stored);
    const MutexLock guard(mutex_);
    Index(stored);
    entries_[IdOf(stored)].folder = std::make_shared<VersionFolder>(*std::move(folder));
  }
  const MutexLock guard(mutex_);
  for (const auto& [id, entry] : entries_) {
    disk_.Run([this, folder = entry.folder, stop = entry.erased.get_token()] {
      for (const auto& [rank, layout] : folder->layouts) {
        if (!Read(*folder, rank, nullptr, stop).ok()) return;
      }
      hooks_.on_verified(IdOf(folder->stored), absl::OkStatus());
    });
  }
  return found;
}

void Archive::Index(const v1::StoredVersion& stored) {
  entries_[IdOf(stored)].name = ModelName::Of(stored);
  for (int rank = 0; rank < stored.shards_size(); ++rank) {
    const v1::StoredVersion::Shard& shard = stored.shards(rank);
    if (shard.holder() == stored.holder()) places_[ShardId{shard.id()}] = {IdOf(stored), rank};
  }
}

std::optional<Archive::Entry> Archive::Forget(VersionId version_id) {
  const MutexLock lock(mutex_);
  auto entry = entries_.extract(version_id);
  if (!entry) return std::nullopt;
  std::erase_if(places_, [&](const auto& place) { return place.second.first == version_id; });
  return std::move(entry.mapped());
}

void Archive::Save(v1::StoredVersion stored, VersionFolder::Shards shards) {
  const MutexLock lock(mutex_);
  Index(stored);
  Entry& entry = entries_[IdOf(stored)];
  entry.in_memory = shards;
  disk_.Run([this, stored = std::move(stored), shards = std::move(shards),
             stop = entry.erased]() mutable { Write(stored, std::move(shards), stop); });
}

void Archive::Write(const v1::StoredVersion& stored, VersionFolder::Shards shards,
                    const std::stop_source& stop) {
  absl::StatusOr<VersionFolder> folder = [&] {
    std::list<std::stop_callback<std::function<void()>>> watches;
    for (const auto& [rank, shard] : shards) {
      watches.emplace_back(shard->evicted.get_token(), [stop] { stop.request_stop(); });
    }
    return VersionFolder::Write(state_dir_, stored, std::exchange(shards, {}), stop.get_token());
  }();
  if (const absl::Status read =
          folder.ok() ? folder->ReadBack(layouts_, stop.get_token()) : absl::OkStatus();
      !read.ok()) {
    folder->Remove().IgnoreError();
    folder = read;
  }
  if (absl::IsCancelled(folder.status())) {
    folder = absl::ResourceExhaustedError(
        "a later publish needed its memory before it was saved; raise --memory_limit, or use a "
        "faster disk");
  }
  const ModelName name = ModelName::Of(stored);
  const absl::Status outcome =
      Annotate(folder.status(), name.ToString(stored.version()) + " is only in memory");
  {
    VersionFolder::Shards freed_unlocked;
    MutexLock lock(mutex_);
    const auto entry = entries_.find(IdOf(stored));
    if (entry == entries_.end()) {  // The version was erased during the write.
      lock.unlock();
      if (folder.ok()) folder->Remove().IgnoreError();
      return;
    }
    freed_unlocked.swap(entry->second.in_memory);
    if (folder.ok()) {
      entry->second.folder = std::make_shared<VersionFolder>(*std::move(folder));
      entry->second.erased = {};
      if (failures_.erase(name) > 0) LogInfo("%s is being saved again", name.ToString());
    } else {
      if (!failures_.contains(name)) {
        Log(Severity::kError, outcome.message(), {{"event", "save_failed"}, {"model", name.model}});
      }
      failures_[name] = std::string(outcome.message());
    }
  }
  if (!outcome.ok()) Forget(IdOf(stored));
  hooks_.on_saved(IdOf(stored), outcome);
}

bool Archive::IsWriting() {
  const MutexLock lock(mutex_);
  return std::ranges::any_of(entries_, [](const auto& entry) { return !entry.second.folder; });
}

std::shared_ptr<HeldShard> Archive::Load(ShardId shard_id) {
  const MutexLock lock(mutex_);
  const auto place = places_.find(shard_id);
  if (place == places_.end()) return nullptr;
  const auto [version_id, rank] = place->second;
  Entry& entry = entries_.at(version_id);
  if (entry.in_memory.contains(rank)) return entry.in_memory[rank];
  if (entry.folder == nullptr) return nullptr;
  const auto shard = std::make_shared<HeldShard>(HeldShard{entry.folder->layouts.at(rank)});
  blocking_.Run([this, shard, rank = rank, folder = entry.folder, stop = entry.erased.get_token()] {
    const absl::Status filled = Fill(*folder, rank, *shard, stop);
    if (!filled.ok()) Unload(IdOf(folder->stored));  // So that the next fetch tries again.
    shard->ready.Set(stop.stop_requested() && !filled.ok() ? ShardGoneError() : filled);
  });
  return entry.in_memory[rank] = shard;
}

absl::Status Archive::Fill(const VersionFolder& folder, int rank, HeldShard& shard,
                           const std::stop_token& stop) {
  FERRY_ASSIGN_OR_RETURN(shard.storage, pool_->Allocate(shard.layout->size_bytes));
  FERRY_RETURN_IF_ERROR(Read(folder, rank, shard.storage->data, stop));
  shard.checksums.resize(StretchCount(shard.storage->size));
  ChecksumStretches(shard.bytes(), shard.checksums.data());
  return absl::OkStatus();
}

// Reports a damaged version before returning, so that the fetch can fall back to an older one.
absl::Status Archive::Read(const VersionFolder& folder, int rank, std::byte* shard,
                           const std::stop_token& stop) {
  const absl::Status read = folder.Read(rank, shard, stop);
  if (read.ok() || stop.stop_requested() || absl::IsResourceExhausted(read)) return read;
  const absl::Status damage = NoteDamage(folder.path, read);
  Forget(IdOf(folder.stored));
  hooks_.on_verified(IdOf(folder.stored), damage);
  return damage;
}

// Keeps the folder, since an operator may be able to salvage part of it.
absl::Status Archive::NoteDamage(const std::string& path, const absl::Status& finding) {
  const std::string text =
      absl::IsUnimplemented(finding)
          ? std::string(finding.message())
          : absl::StrFormat("the version in %s is damaged, and is not served (%s); remove it",
                            Quote(path), finding.message());
  NoteProblem(text, "file_damaged");
  return absl::UnavailableError(text);
}

void Archive::NoteProblem(const std::string& text, absl::string_view event) {
  const MutexLock lock(mutex_);
  if (std::ranges::count(problems_, text) > 0) return;
  Log(Severity::kError, problems_.emplace_back(text), {{"event", event}});
}

VersionFolder::Shards Archive::Unload(VersionId version_id) {
  const MutexLock lock(mutex_);
  const auto entry = entries_.find(version_id);
  if (entry == entries_.end() || entry->second.folder == nullptr) return {};
  return std::exchange(entry->second.in_memory, {});
}

void Archive::Erase(VersionId version_id, Done done) {
  std::optional<Entry> entry = Forget(version_id);
  if (!entry) return done(absl::OkStatus());
  entry->erased.request_stop();
  auto remove = [this, folder = entry->folder, done = std::move(done)]() mutable {
    const absl::Status removed = folder ? folder->Remove() : absl::OkStatus();
    if (!removed.ok()) NoteProblem(std::string(removed.message()), "erase_failed");
    done(removed);
  };
  // Write() removes a version that it is still writing, so queue `done` behind it on `disk_`.
  entry->folder ? blocking_.Run(std::move(remove)) : disk_.Run(std::move(remove));
}

void Archive::SetAside(VersionId version_id) {
  const std::optional<Entry> entry = Forget(version_id);
  if (!entry) return;
  entry->erased.request_stop();
  if (entry->folder == nullptr) return;
  NoteProblem(
      absl::StrFormat("%s is not served, since it is older than a drop that did not know of "
                      "it; remove %s",
                      entry->name.ToString(entry->folder->stored.version()),
                      Quote(entry->folder->path)),
      "version_set_aside");
}

absl::Status Archive::RecordDrops(v1::StoredDrops drops) {
  FERRY_RETURN_IF_ERROR(unreadable_drops_);
  const absl::Status written = WriteDrops(state_dir_, std::move(drops));
  if (!written.ok()) LogWarning("drops are not recorded: %s", written.message());
  return written;
}

absl::Status Archive::RecordMarks(v1::StoredMarks marks) {
  const absl::Status written = WriteMarks(state_dir_, std::move(marks));
  if (!written.ok()) LogWarning("tags and rollbacks are not recorded: %s", written.message());
  return written;
}

void Archive::Describe(v1::NodeStatus::Weights& status) {
  const MutexLock lock(mutex_);
  for (const auto& [id, entry] : entries_) {
    if (entry.folder != nullptr) status.set_stored_count(status.stored_count() + 1);
  }
  for (const std::string& text : problems_) status.add_storage_problems(Printable(text, 2000));
  for (const auto& [name, text] : failures_) status.add_storage_problems(Printable(text, 2000));
}

// Stops reads but lets writes finish, so that a clean shutdown saves what it can.
void Archive::Stop() {
  const MutexLock lock(mutex_);
  for (auto& [id, entry] : entries_) {
    if (entry.folder != nullptr) entry.erased.request_stop();
  }
}

}  // namespace ferry::server
