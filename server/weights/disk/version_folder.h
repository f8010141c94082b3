#pragma once

#include <map>
#include <memory>
#include <stop_token>
#include <string>

#include "proto/stored.pb.h"
#include "server/weights/common/held_shard.h"
#include "server/weights/common/layout_store.h"

namespace ferry::server {

// This node's part of one version, in --state_dir. The folder appears whole or not at all, and then
// never changes. All methods block.
struct VersionFolder {
  using Shards = std::map<int, std::shared_ptr<HeldShard>>;  // By rank.

  // "version-SERIAL-ID". No name that a user chose appears in the path.
  static std::string NameOf(const v1::StoredVersion& stored);
  // The serial in the folder's name, or 0 if there is none. Does not open the folder.
  static uint64_t SerialIn(const std::string& path);

  static absl::StatusOr<VersionFolder> Write(const std::string& state_dir, v1::StoredVersion stored,
                                             const Shards& shards, const std::stop_token& stop);

  // Checks everything except the tensors' bytes.
  static absl::StatusOr<VersionFolder> Open(const std::string& path, LayoutStore& layouts);

  // Verifies the files that Write() wrote, reading from the disk and not the page cache.
  absl::Status ReadBack(LayoutStore& store, const std::stop_token& stop) const;

  // As ReadShardFile() does. Requires a rank in `layouts`.
  absl::Status Read(int rank, std::byte* shard, const std::stop_token& stop) const;

  // Renames the folder before deleting it, so a crash midway leaves no partial version.
  absl::Status Remove() const;

  std::string path;
  v1::StoredVersion stored;
  std::map<int, std::shared_ptr<const ShardLayout>> layouts;  // By rank.
};

// Returns the folders' paths. Deletes any that a killed daemon left half written or half removed.
absl::StatusOr<std::vector<std::string>> ListVersionFolders(const std::string& state_dir);

// The drops and the marks recorded in --state_dir. A write replaces its file atomically.
absl::StatusOr<v1::StoredDrops> ReadDrops(const std::string& state_dir);
absl::Status WriteDrops(const std::string& state_dir, v1::StoredDrops drops);
absl::StatusOr<v1::StoredMarks> ReadMarks(const std::string& state_dir);
absl::Status WriteMarks(const std::string& state_dir, v1::StoredMarks marks);

}  // namespace ferry::server
