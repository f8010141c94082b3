#include "server/weights/disk/version_folder.h"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "core/os/file.h"
#include "core/os/staged_folder.h"
#include "kernels/checksum/checksum.h"
#include "model/json_file.h"
#include "server/weights/disk/shard_file.h"
#include "server/weights/disk/stored_manifest.h"

namespace ferry::server {
namespace {

namespace fs = std::filesystem;

constexpr char kPrefix[] = "version-";
constexpr char kManifest[] = "manifest.json";
constexpr char kDropsFile[] = "/.drops.json";
constexpr char kMarksFile[] = "/.marks.json";

std::string TensorsName(int rank) { return absl::StrCat("rank-", rank, ".safetensors"); }
std::string LayoutName(int rank) { return absl::StrCat("rank-", rank, ".layout"); }

absl::Status WriteText(const std::string& path, const std::string& text) {
  FERRY_ASSIGN_OR_RETURN(const File file, File::Open(path, File::Mode::kCreate));
  return file.Write(0, text.data(), std::ssize(text));
}

// So that a rename outlives a power cut. Not every file system can sync a folder.
void SyncFolder(const std::string& path) {
  fsync(UniqueFd(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)).get());
}

absl::Status ReplaceFile(const std::string& path, const std::string& text) {
  const std::string staged = path + ".partial";
  unlink(staged.c_str());
  FERRY_ASSIGN_OR_RETURN(const File file, File::Open(staged, File::Mode::kCreate));
  FERRY_RETURN_IF_ERROR(file.Write(0, text.data(), std::ssize(text)));
  FERRY_RETURN_IF_ERROR(file.Sync());
  if (rename(staged.c_str(), path.c_str()) != 0) return ErrnoError("cannot write " + Quote(path));
  SyncFolder(fs::path(path).parent_path());
  return absl::OkStatus();
}

// Empty if there is no such file.
template <typename Stored>
absl::StatusOr<Stored> ReadList(const std::string& path,
                                absl::StatusOr<Stored> (*parse)(absl::string_view)) {
  if (std::error_code ignored; !fs::exists(path, ignored)) return Stored();
  FERRY_ASSIGN_OR_RETURN(const std::string text, ReadSmallFile(path));
  absl::StatusOr<Stored> stored = parse(text);
  FERRY_RETURN_IF_ERROR(Annotate(stored.status(), Quote(path)));
  return stored;
}

// Fails early: filling the disk on every retry would harm its other users.
absl::Status CheckRoom(const std::string& state_dir, const VersionFolder::Shards& shards) {
  int64_t needed = 0;
  for (const auto& [rank, shard] : shards) needed += shard->layout->size_bytes;
  std::error_code error;
  const auto available = static_cast<int64_t>(fs::space(state_dir, error).available);
  if (error || needed <= available) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the disk of %s is too full for %s; free some space, or give a larger --state_dir",
      Quote(state_dir), FormatSize(needed)));
}

}  // namespace

std::string VersionFolder::NameOf(const v1::StoredVersion& stored) {
  return absl::StrFormat("%s%d-%016x", kPrefix, stored.serial(), stored.id());
}

uint64_t VersionFolder::SerialIn(const std::string& path) {
  const std::vector<std::string> parts = absl::StrSplit(fs::path(path).filename().string(), '-');
  uint64_t serial = 0;
  const bool has_one = parts.size() > 1 && absl::SimpleAtoi(parts[1], &serial);
  return has_one && serial <= kHighestSerial ? serial : 0;
}

absl::StatusOr<VersionFolder> VersionFolder::Write(const std::string& state_dir,
                                                   v1::StoredVersion stored, const Shards& shards,
                                                   const std::stop_token& stop) {
  FERRY_RETURN_IF_ERROR(CheckRoom(state_dir, shards));
  VersionFolder folder = {state_dir + "/" + NameOf(stored), std::move(stored)};
  FERRY_ASSIGN_OR_RETURN(StagedFolder staged, StagedFolder::Begin(folder.path));
  for (const auto& [rank, shard] : shards) {
    FERRY_RETURN_IF_ERROR(shard->ready.Await(stop));
    v1::StoredVersion::Files& entry = *folder.stored.add_files();
    FERRY_ASSIGN_OR_RETURN(entry, WriteShardFile(staged.PathOf(TensorsName(rank)), *shard, stop));
    entry.set_rank(rank);
    FERRY_RETURN_IF_ERROR(WriteText(staged.PathOf(LayoutName(rank)), shard->layout->serialized));
    folder.layouts[rank] = shard->layout;
  }
  FERRY_ASSIGN_OR_RETURN(const std::string manifest, PrintManifest(folder.stored));
  FERRY_RETURN_IF_ERROR(WriteText(staged.PathOf(kManifest), manifest));
  FERRY_RETURN_IF_ERROR(staged.Commit());
  return folder;
}

absl::Status VersionFolder::ReadBack(LayoutStore& store, const std::stop_token& stop) const {
  std::error_code ignored;
  for (fs::directory_iterator file(path, ignored); file != fs::directory_iterator();
       file.increment(ignored)) {
    // Evict the file from the page cache, so that the check reads what the disk has.
    const UniqueFd fd(open(file->path().c_str(), O_RDONLY | O_CLOEXEC));
    posix_fadvise(fd.get(), 0, 0, POSIX_FADV_DONTNEED);
  }
  FERRY_ASSIGN_OR_RETURN(const VersionFolder reopened, Open(path, store));
  for (const auto& [rank, layout] : reopened.layouts) {
    FERRY_RETURN_IF_ERROR(reopened.Read(rank, nullptr, stop));
  }
  return absl::OkStatus();
}

absl::StatusOr<VersionFolder> VersionFolder::Open(const std::string& path, LayoutStore& layouts) {
  const std::string manifest_path = path + "/" + kManifest;
  FERRY_ASSIGN_OR_RETURN(const std::string text, ReadSmallText(manifest_path));
  absl::StatusOr<v1::StoredVersion> stored = ParseManifest(text);
  FERRY_RETURN_IF_ERROR(Annotate(stored.status(), Quote(manifest_path)));
  if (fs::path(path).filename() != NameOf(*stored)) {
    return absl::DataLossError("the folder's name should be " + NameOf(*stored));
  }
  VersionFolder folder = {path, *std::move(stored)};
  for (const v1::StoredVersion::Files& entry : folder.stored.files()) {
    const std::string layout_path = path + "/" + LayoutName(entry.rank());
    FERRY_ASSIGN_OR_RETURN(std::string serialized, ReadSmallFile(layout_path));
    if (ChecksumOfText(serialized) != folder.stored.shards(entry.rank()).layout_checksum()) {
      return absl::DataLossError(Quote(layout_path) + " does not have the bytes that were written");
    }
    FERRY_ASSIGN_OR_RETURN(const auto layout, layouts.Add(std::move(serialized)));
    FERRY_RETURN_IF_ERROR(InspectShardFile(path + "/" + TensorsName(entry.rank()), *layout, entry));
    folder.layouts[entry.rank()] = layout;
  }
  return folder;
}

absl::Status VersionFolder::Read(int rank, std::byte* shard, const std::stop_token& stop) const {
  const auto entry = std::ranges::find(stored.files(), rank, &v1::StoredVersion::Files::rank);
  return ReadShardFile(path + "/" + TensorsName(rank), *layouts.at(rank), *entry, shard, stop);
}

absl::Status VersionFolder::Remove() const {
  const fs::path hidden = fs::path(path).replace_filename("." + NameOf(stored) + ".gone");
  if (rename(path.c_str(), hidden.c_str()) != 0 && errno != ENOENT) {
    return ErrnoError("cannot remove " + Quote(path));
  }
  SyncFolder(hidden.parent_path());
  std::error_code ignored;
  fs::remove_all(hidden, ignored);
  return absl::OkStatus();
}

absl::StatusOr<v1::StoredDrops> ReadDrops(const std::string& state_dir) {
  return ReadList(state_dir + kDropsFile, ParseDrops);
}

absl::Status WriteDrops(const std::string& state_dir, v1::StoredDrops drops) {
  FERRY_ASSIGN_OR_RETURN(const std::string text, PrintDrops(std::move(drops)));
  return ReplaceFile(state_dir + kDropsFile, text);
}

absl::StatusOr<v1::StoredMarks> ReadMarks(const std::string& state_dir) {
  return ReadList(state_dir + kMarksFile, ParseMarks);
}

absl::Status WriteMarks(const std::string& state_dir, v1::StoredMarks marks) {
  FERRY_ASSIGN_OR_RETURN(const std::string text, PrintMarks(std::move(marks)));
  return ReplaceFile(state_dir + kMarksFile, text);
}

absl::StatusOr<std::vector<std::string>> ListVersionFolders(const std::string& state_dir) {
  std::vector<std::string> paths;
  std::error_code error, ignored;
  for (fs::directory_iterator entry(state_dir, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (name.starts_with(kPrefix)) paths.push_back(entry->path());
    if (name.starts_with(std::string(".") + kPrefix) &&
        (name.ends_with(".partial") || name.ends_with(".gone"))) {
      fs::remove_all(entry->path(), ignored);
    }
  }
  errno = error.value();
  if (error) return ErrnoError("cannot list " + Quote(state_dir));
  return paths;
}

}  // namespace ferry::server
