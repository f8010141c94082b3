#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "core/mutex.h"
#include "proto/node.pb.h"
#include "server/exec/client.h"
#include "server/runtime/strand.h"
#include "server/runtime/wait_group.h"
#include "server/weights/common/peers.h"
#include "server/weights/disk/archive.h"
#include "server/weights/store/copy_cache.h"
#include "server/weights/store/delta_bases.h"
#include "server/weights/store/inventory.h"
#include "server/weights/store/shard_slots.h"

namespace ferry::server {

// The shards published on this node: in memory, in the archive, or both. The Inventory decides
// which stay, even after their publishers exit. This class carries out its actions, and sends its
// requests to the coordinator. Any thread may use it.
class ShardStore {
 public:
  ShardStore(const Peers& peers, LayoutStore& layouts, CopyCache& copies, MemoryManager& memory,
             ThreadPool& threads, BlockingPool& blocking);

  // Call once the daemon has its address, and before it joins its cluster. Blocks.
  absl::Status OpenStateDir(const std::string& state_dir);

  // Host memory for a rank's next shard. Blocks. Fails the rank's oldest pending shards if there
  // are too many and, if memory is short, spills retired shards that are still being read.
  absl::StatusOr<ShardSlots::Taken> Reserve(Client& client, const std::string& model, int rank,
                                            int64_t bytes, int keep, ShardSlots::Writer writer,
                                            const std::stop_token& stop);

  struct Publication {
    std::string model;
    v1::ShardOffer offer;  // Publish() adds the shard and layout ids.
    std::shared_ptr<const ShardLayout> layout;
    std::shared_ptr<Storage> storage;  // On the host.
    std::shared_ptr<Storage> on_gpu;   // If set, the bytes have yet to be copied from there.
    Budget::Charge charge;             // For the layout and other metadata.
    std::vector<uint64_t> checksums;   // Empty unless the publisher computed them.
  };
  absl::Status CheckNotFenced(const Client& client, const Publication& publication);

  // Does not block. `reply` gets the version once it has committed.
  void Publish(Client& client, Publication publication, Reply<ManifestPointer> reply);
  // Blocks until the client's pending publishes of the model, or of this label, have an outcome.
  absl::Status AwaitCommits(const Client& client, const ModelName& name,
                            std::optional<int64_t> label, const std::stop_token& stop);

  // Records what one of the client's readers has applied, until the client ends. Blocks briefly, so
  // that whoever next asks the coordinator sees the change.
  absl::Status SetReader(Client& client, v1::Reader reader);

  // These block. Hear() does so only for drops and marks, until they have reached the disk.
  absl::StatusOr<v1::WeightsResponse> Hear(const v1::CatalogUpdate& update);
  absl::StatusOr<v1::WeightsResponse> Digest(const v1::DigestRequest& request);

  // Call when a coordinator with no record of this daemon has admitted it.
  void Rejoin();
  // Blocks until the requests queued so far have reached the coordinator, or for `patience`.
  void AwaitSent(absl::Duration patience);

  // Null unless the shard was published to this daemon, and has not been retired.
  std::shared_ptr<HeldShard> FindInMemory(ShardId shard_id);
  // Pins shards or cached copies. Unavailable if one is missing; a missing delta base is no error.
  absl::Status Pin(const v1::SessionRequest::Pin& request, PinnedShards& pins);
  // Keeps `pins` as the delta base for the reader's next fetch of this resolved spec.
  void KeepAsBase(const v1::Member& reader, uint64_t spec_id, const PinnedShards& pins);
  DeltaBases& bases() { return bases_; }

  // Adds the versions that are held here, and takes out the cached ones that have been dropped.
  void AddTo(const ModelName& name, VersionSearch::Local& local);
  // Whether a later drop names the version's model or label, even without listing its id.
  bool IsCovered(const ModelName& name, const v1::VersionInfo& info);
  // Tells the coordinator of a new cached copy. False if the version has been dropped.
  bool NoteCached(const ModelName& name, const v1::VersionInfo& info);

  void Describe(v1::NodeStatus::Weights& status);
  // Saves every committed version that is not on the disk, now and from now on.
  void Drain();
  bool IsSaving() { return archive_.IsWriting(); }
  void Stop();

 private:
  static constexpr absl::Duration kPollingPause = absl::Milliseconds(5);

  struct Publisher {
    Strand intake;  // Keeps offers in order, though copying from a GPU takes a while.
    std::map<std::pair<ModelName, int>, std::shared_ptr<ShardSlots>> slots_by_rank;
  };
  struct Entry {
    std::shared_ptr<HeldShard> shard;
    ClientId publisher_id = {};
    Reply<ManifestPointer> on_outcome;  // Null once the version has committed.
    Budget::Charge charge;
    Instant published = EventLoop::Clock::now();
  };

  absl::Status AnswerRollCall(ShardId shard_id, const v1::RollCall& call);
  std::shared_ptr<ShardSlots> SlotsOf(Client& client, const ModelName& name, int rank);
  void OnPublisherEnded(ClientId id, const std::string& cause_of_death);
  absl::Status BoundBacklog(const ModelName& name, int rank, int64_t bytes,
                            const std::stop_token& stop);
  bool MakeRoom(const ModelName& name, int rank);
  bool IsRetiredShardInUse(const ModelName& name);
  void Evict(const ModelName& name, HeldShard& shard);
  void TakeIn(ShardId id, std::shared_ptr<HeldShard> shard, std::shared_ptr<Storage> on_gpu,
              Done done);

  // Runs `change` under the lock, carries out the actions it returns, and sends queued requests to
  // the coordinator. Blocks until any drops and marks have reached the disk.
  void Update(absl::FunctionRef<Inventory::Actions(Inventory&)> change);
  void Note(absl::FunctionRef<void(Inventory&)> change);
  void SendNews();
  void Record(const Inventory::Actions& actions);

  Inventory& inventory() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Release(const Inventory::Actions::Release& release, const WaitGroup& erasing,
               Deferred& after) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Retire(const ModelName& name, std::shared_ptr<HeldShard> shard, Deferred& after)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Uncache(const v1::Drop& drop, Deferred& after) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void FreeSlots(const ModelName& name, Deferred& after) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Save(const Inventory::Part& part) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Settle(ShardId shard_id, const absl::StatusOr<ManifestPointer>& outcome, Deferred& after)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Peers& peers_;
  CopyCache& copies_;
  MemoryManager& memory_;
  ThreadPool& threads_;
  BlockingPool& blocking_;
  const uint64_t watcher_id_;  // For the liveness of readers that have bases here.
  const Strand outbox_;
  Archive archive_;
  DeltaBases bases_;
  std::stop_source stopping_;

  // Held during MakeRoom(), so that a second publish waits for the memory. Take it before `mutex_`.
  Mutex room_mutex_;
  std::string spill_folder_;
  Budget spill_budget_;

  // Held until a drop or a mark has reached the disk, so that a retry of the coordinator's update
  // is not answered sooner. Take it before `mutex_`. A std::mutex, since it is locked
  // conditionally.
  std::mutex drop_mutex_;
  bool has_recorded_drops_ = false;
  bool has_recorded_marks_ = false;
  bool has_dropped_files_ = false;

  Mutex mutex_;
  // Made on first use, because it needs the daemon's address.
  std::optional<Inventory> inventory_ ABSL_GUARDED_BY(mutex_);
  bool is_sending_ ABSL_GUARDED_BY(mutex_) = false;
  std::map<ClientId, Publisher> publishers_ ABSL_GUARDED_BY(mutex_);
  std::map<ShardId, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  // Shards that a fetch or a save may still be reading.
  std::vector<std::pair<ModelName, std::weak_ptr<HeldShard>>> retired_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ferry::server
