#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "core/unique_fd.h"
#include "server/memory/memory_manager.h"
#include "server/runtime/strand.h"
#include "server/weights/model_name.h"
#include "server/weights/version_folder.h"

namespace ferry::server {

// The versions in --state_dir. It writes them one at a time in the background, and reads a shard
// back when a fetch wants it. Any thread may use it, and only Open() blocks.
class Archive {
 public:
  // Told how a save has ended, or that a version has turned out to be damaged. It may block.
  using Report = std::function<void(const ModelName&, uint64_t version_id, const absl::Status&)>;

  Archive(LayoutStore& layouts, MemoryManager& memory, BlockingPool& blocking, Report report)
      : layouts_(layouts),
        memory_(memory),
        blocking_(blocking),
        report_(std::move(report)),
        disk_(blocking) {}

  // Before any other use. Gives the versions that are there, and goes on to check their bytes.
  absl::StatusOr<std::vector<v1::StoredVersion>> Open(const std::string& state_dir);
  bool is_open() const { return lock_.valid(); }

  // Repeating it is harmless. A shard that is evicted meanwhile ends it.
  void Save(v1::StoredVersion stored, VersionFolder::Shards shards);
  bool HasWritten(uint64_t version_id);
  bool HasOrIsWriting(uint64_t version_id);
  bool IsWriting();

  // Null if it has no such shard. Otherwise the result is ready, or will be.
  std::shared_ptr<HeldShard> Load(uint64_t shard_id);
  // Lets go of the memory of a version's shards, and gives those.
  VersionFolder::Shards Unload(uint64_t version_id);

  // `done` runs once it is off the disk.
  void Erase(uint64_t version_id, Done done);

  void Describe(v1::NodeStatus::Weights& status);
  void Stop();

 private:
  struct Entry {
    ModelName name;
    std::shared_ptr<const VersionFolder> folder;  // Null while it is being written.
    VersionFolder::Shards in_memory;
    std::stop_source erased;
  };

  void Index(const v1::StoredVersion& stored);  // Needs the lock.
  std::optional<Entry> Forget(uint64_t version_id);

  void Write(const v1::StoredVersion& stored, VersionFolder::Shards shards,
             const std::stop_source& stop);
  absl::Status Fill(const VersionFolder& folder, int rank, HeldShard& shard,
                    const std::stop_token& stop);
  absl::Status Read(const VersionFolder& folder, int rank, std::byte* shard,
                    const std::stop_token& stop);
  absl::Status NoteDamage(const std::string& path, const absl::Status& finding);

  LayoutStore& layouts_;
  MemoryManager& memory_;
  BlockingPool& blocking_;
  const Report report_;
  const Strand disk_;
  std::string state_dir_;
  UniqueFd lock_;
  std::shared_ptr<Pool> pool_;

  std::mutex mutex_;
  std::map<uint64_t, Entry> entries_;                    // By version.
  std::map<uint64_t, std::pair<uint64_t, int>> places_;  // The version and the rank, by shard.
  std::vector<std::string> damage_;
  std::map<ModelName, std::string> failures_;  // Of each one's last save.
};

}  // namespace ferry::server
