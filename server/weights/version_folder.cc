#include "server/weights/version_folder.h"

#include <filesystem>

#include "core/file.h"
#include "core/staged_folder.h"
#include "kernels/checksum/checksum.h"
#include "model/json_file.h"
#include "server/weights/shard_file.h"
#include "server/weights/stored_manifest.h"

namespace ferry::server {
namespace {

namespace fs = std::filesystem;

constexpr char kPrefix[] = "version-";
constexpr char kManifest[] = "manifest.json";

std::string TensorsName(int rank) { return absl::StrCat("rank-", rank, ".safetensors"); }
std::string LayoutName(int rank) { return absl::StrCat("rank-", rank, ".layout"); }

absl::Status WriteText(const std::string& path, const std::string& text) {
  FERRY_ASSIGN_OR_RETURN(const File file, File::Open(path, File::Mode::kCreate));
  return file.Write(0, text.data(), std::ssize(text));
}

// Writing until the disk is full would harm its other users, at every try.
absl::Status CheckRoom(const std::string& state_dir, const VersionFolder::Shards& shards) {
  int64_t needed = 0;
  for (const auto& [rank, shard] : shards) needed += shard->layout->size_bytes;
  std::error_code error;
  const auto available = static_cast<int64_t>(fs::space(state_dir, error).available);
  if (error || needed <= available) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrFormat("the disk of %s is too full for %s; free some, or give a larger --state_dir",
                      Quote(state_dir), FormatSize(needed)));
}

}  // namespace

std::string VersionFolder::NameOf(const v1::StoredVersion& stored) {
  return absl::StrFormat("%s%d-%016x", kPrefix, stored.serial(), stored.id());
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

absl::StatusOr<VersionFolder> VersionFolder::Open(const std::string& path, LayoutStore& layouts) {
  const std::string manifest_path = path + "/" + kManifest;
  FERRY_ASSIGN_OR_RETURN(const std::string text, ReadSmallText(manifest_path));
  absl::StatusOr<v1::StoredVersion> stored = ParseManifest(text);
  FERRY_RETURN_IF_ERROR(Annotate(stored.status(), Quote(manifest_path)));
  if (fs::path(path).filename() != NameOf(*stored)) {
    return absl::DataLossError("its name should be " + NameOf(*stored));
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
  std::error_code ignored;
  fs::remove_all(hidden, ignored);
  return absl::OkStatus();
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
