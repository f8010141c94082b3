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

  // No name that a user chose is a part of it.
  static std::string NameOf(const v1::StoredVersion& stored);
  // By its name alone. 0 if that has none.
  static uint64_t SerialIn(const std::string& path);

  static absl::StatusOr<VersionFolder> Write(const std::string& state_dir, v1::StoredVersion stored,
                                             const Shards& shards, const std::stop_token& stop);

  // Checks all but the tensors' bytes.
  static absl::StatusOr<VersionFolder> Open(const std::string& path, LayoutStore& layouts);

  // Checks all that Write() has left on the disk.
  absl::Status ReadBack(LayoutStore& store, const std::stop_token& stop) const;

  // As ReadShardFile() does. Requires a rank in `layouts`.
  absl::Status Read(int rank, std::byte* shard, const std::stop_token& stop) const;

  // It is gone at once, even if the process is killed before its files are.
  absl::Status Remove() const;

  std::string path;
  v1::StoredVersion stored;
  std::map<int, std::shared_ptr<const ShardLayout>> layouts;  // By rank.
};

// The versions' folders. It removes what a killed daemon has left half written or half removed.
absl::StatusOr<std::vector<std::string>> ListVersionFolders(const std::string& state_dir);

// The drops that the daemon has recorded beside them. The file is replaced whole or not at all.
absl::StatusOr<v1::StoredDrops> ReadDrops(const std::string& state_dir);
absl::Status WriteDrops(const std::string& state_dir, v1::StoredDrops drops);

}  // namespace ferry::server
