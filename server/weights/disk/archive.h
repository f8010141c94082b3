#pragma once

#include <functional>
#include <map>

#include "core/mutex.h"
#include "core/os/unique_fd.h"
#include "server/memory/memory_manager.h"
#include "server/runtime/strand.h"
#include "server/weights/common/versions.h"
#include "server/weights/disk/version_folder.h"

namespace ferry::server {

// The versions in --state_dir. Writes them one at a time in the background, and reads a shard back
// when a fetch needs it. Any thread may use it. Only Open() and the Record methods block.
class Archive {
 public:
  // `on_saved` gets the outcome of a Save(). `on_verified` gets the outcome of checking a version
  // that Open() found, and any damage that a later read finds.
  struct Hooks {
    std::function<void(VersionId version_id, const absl::Status&)> on_saved;
    std::function<void(VersionId version_id, const absl::Status&)> on_verified;
  };

  Archive(LayoutStore& layouts, MemoryManager& memory, BlockingPool& blocking, Hooks hooks)
      : layouts_(layouts),
        memory_(memory),
        blocking_(blocking),
        hooks_(std::move(hooks)),
        disk_(blocking) {}

  // Call Open() first. It lists the stored versions, and checks their bytes in the background.
  struct Contents {
    std::vector<v1::StoredVersion> versions;
    v1::StoredDrops drops;
    v1::StoredMarks marks;
    uint64_t last_serial = 0;  // The highest, counting folders that fail to open.
  };
  absl::StatusOr<Contents> Open(const std::string& state_dir);
  bool is_open() const { return lock_.valid(); }

  // Writes the version and reads it back. Fails if a shard is evicted before it is written.
  void Save(v1::StoredVersion stored, VersionFolder::Shards shards);
  bool IsWriting();

  // Null if there is no such shard. Otherwise wait for the shard's `ready`.
  std::shared_ptr<HeldShard> Load(ShardId shard_id);
  // Stops holding a saved version's shards in memory, and returns them.
  VersionFolder::Shards Unload(VersionId version_id);

  // `done` runs once the version is off the disk.
  void Erase(VersionId version_id, Done done);
  // Stops serving a version that may have been dropped. Keeps its folder, and logs the path.
  void SetAside(VersionId version_id);
  // These block. For one thread at a time.
  absl::Status RecordDrops(v1::StoredDrops drops);
  absl::Status RecordMarks(v1::StoredMarks marks);

  void Describe(v1::NodeStatus::Weights& status);
  void Stop();

 private:
  struct Entry {
    ModelName name;
    std::shared_ptr<const VersionFolder> folder;  // Null while the version is being written.
    VersionFolder::Shards in_memory;
    std::stop_source erased;
  };

  void Index(const v1::StoredVersion& stored) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::optional<Entry> Forget(VersionId version_id);

  void Write(const v1::StoredVersion& stored, VersionFolder::Shards shards,
             const std::stop_source& stop);
  absl::Status Fill(const VersionFolder& folder, int rank, HeldShard& shard,
                    const std::stop_token& stop);
  absl::Status Read(const VersionFolder& folder, int rank, std::byte* shard,
                    const std::stop_token& stop);
  absl::Status NoteDamage(const std::string& path, const absl::Status& finding);
  void NoteProblem(const std::string& text, absl::string_view event);

  LayoutStore& layouts_;
  MemoryManager& memory_;
  BlockingPool& blocking_;
  const Hooks hooks_;
  const Strand disk_;
  std::string state_dir_;
  UniqueFd lock_;
  std::shared_ptr<Pool> pool_;
  absl::Status unreadable_drops_;

  Mutex mutex_;
  std::map<VersionId, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  // Each shard's version and rank.
  std::map<ShardId, std::pair<VersionId, int>> places_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::string> problems_ ABSL_GUARDED_BY(mutex_);
  std::map<ModelName, std::string> failures_ ABSL_GUARDED_BY(mutex_);  // If the last save failed.
};

}  // namespace ferry::server
