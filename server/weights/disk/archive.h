#pragma once

#include <functional>
#include <map>

#include "core/mutex.h"
#include "core/os/unique_fd.h"
#include "server/memory/memory_manager.h"
#include "server/runtime/strand.h"
#include "server/weights/common/model_name.h"
#include "server/weights/disk/version_folder.h"

namespace ferry::server {

// The versions in --state_dir. It writes them one at a time in the background, and reads a shard
// back when a fetch wants it. Any thread may use it, and it blocks only where it says so.
class Archive {
 public:
  // Each is told once how a version's save, or the check of one that was there, has ended.
  // `on_verified` is also told of damage that is found later.
  struct Hooks {
    std::function<void(uint64_t version_id, const absl::Status&)> on_saved;
    std::function<void(uint64_t version_id, const absl::Status&)> on_verified;
  };

  Archive(LayoutStore& layouts, MemoryManager& memory, BlockingPool& blocking, Hooks hooks)
      : layouts_(layouts),
        memory_(memory),
        blocking_(blocking),
        hooks_(std::move(hooks)),
        disk_(blocking) {}

  // Before any other use. Gives what is there, and goes on to check the versions' bytes.
  struct Contents {
    std::vector<v1::StoredVersion> versions;
    v1::StoredDrops drops;
    uint64_t last_serial = 0;  // Also of the folders that do not open.
  };
  absl::StatusOr<Contents> Open(const std::string& state_dir);
  bool is_open() const { return lock_.valid(); }

  // Writes it and reads it back. A shard that is evicted before it is written ends that.
  void Save(v1::StoredVersion stored, VersionFolder::Shards shards);
  bool IsWriting();

  // Null if it has no such shard. Otherwise the result is ready, or will be.
  std::shared_ptr<HeldShard> Load(uint64_t shard_id);
  // Lets go of the memory of a version's shards, and gives those.
  VersionFolder::Shards Unload(uint64_t version_id);

  // `done` runs once it is off the disk.
  void Erase(uint64_t version_id, Done done);
  // Stops serving a version that may have been dropped, and says that its folder is still there.
  void SetAside(uint64_t version_id);
  // Blocks. For one thread at a time.
  absl::Status RecordDrops(v1::StoredDrops drops);

  void Describe(v1::NodeStatus::Weights& status);
  void Stop();

 private:
  struct Entry {
    ModelName name;
    std::shared_ptr<const VersionFolder> folder;  // Null while it is being written.
    VersionFolder::Shards in_memory;
    std::stop_source erased;
  };

  void Index(const v1::StoredVersion& stored) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::optional<Entry> Forget(uint64_t version_id);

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
  std::map<uint64_t, Entry> entries_ ABSL_GUARDED_BY(mutex_);  // By version.
  std::map<uint64_t, std::pair<uint64_t, int>> places_
      ABSL_GUARDED_BY(mutex_);  // The version and the rank, by shard.
  std::vector<std::string> problems_ ABSL_GUARDED_BY(mutex_);
  std::map<ModelName, std::string> failures_ ABSL_GUARDED_BY(mutex_);  // Of each one's last save.
};

}  // namespace ferry::server
