#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "proto/node.pb.h"
#include "server/exec/client.h"
#include "server/runtime/strand.h"
#include "server/weights/archive.h"
#include "server/weights/berth.h"
#include "server/weights/held_shard.h"
#include "server/weights/model_name.h"
#include "server/weights/peers.h"

namespace ferry::server {

// What has been published on this node. It offers each shard to the coordinator, and keeps it until
// a verdict says otherwise, whatever becomes of its publisher: in memory, in the archive, or both.
// Any thread may use it.
class ShardStore {
 public:
  ShardStore(const Peers& peers, LayoutStore& layouts, MemoryManager& memory, ThreadPool& threads,
             BlockingPool& blocking);

  // Before the daemon joins its cluster. Blocks.
  absl::Status OpenStateDir(const std::string& state_dir);

  // Blocks. If the room is held by readers of a retired version, or by a dead publisher's pending
  // shards, it takes it from them.
  absl::StatusOr<Berth::Taken> Reserve(Client& client, const std::string& model, int rank,
                                       int64_t bytes, int keep, const std::stop_token& stop);

  struct Publication {
    std::string model;
    v1::ShardOffer offer;  // With the fields that the request has.
    std::shared_ptr<const ShardLayout> layout;
    std::shared_ptr<Storage> storage;  // On the host.
    std::shared_ptr<Storage> on_gpu;   // If set, the bytes have yet to be copied from there.
    Budget::Charge charge;             // For all but its bytes.
  };
  // So that a publisher that never waits for its tasks still learns that its run is over.
  absl::Status CheckNotFenced(const Client& client, const Publication& publication);

  // Does not block. `done` gets the verdict.
  void Publish(Client& client, Publication publication, Done done);

  // It blocks only for a drop, until that has reached the disk.
  void Hear(const v1::Verdict& verdict);

  // Tells the coordinator of everything again, after it has forgotten this daemon.
  void Reannounce();
  // Blocks until the coordinator has heard the news so far, or for `patience`.
  void AwaitSent(absl::Duration patience);

  // Unavailable if one is not here. A base need not be.
  absl::Status Pin(const v1::SessionRequest::Pin& request, PinnedShards& pins);

  std::vector<v1::Manifest> ManifestsOf(const ModelName& name);
  void Describe(v1::NodeStatus::Weights& status);
  bool IsSaving() { return archive_.IsWriting(); }
  void Stop();

 private:
  using Clock = EventLoop::Clock;

  struct Publisher {
    Strand intake;  // Keeps its news in order, though a GPU's shard takes a while.
    std::map<std::pair<ModelName, int>, std::shared_ptr<Berth>> berths;
    std::set<ModelName> models;
    std::map<std::tuple<ModelName, int, std::string>, absl::Status> fenced;  // By rank and run too.
  };
  struct Entry {
    std::shared_ptr<HeldShard> shard;
    ModelName name;
    v1::ShardOffer offer;
    Clock::time_point connected;
    Clock::time_point deadline;
    Done on_verdict;  // Null once it has committed.
    Budget::Charge charge;
    bool is_offered = false;
  };
  struct Model {
    std::map<uint64_t, v1::Manifest> manifests;  // By id.
    uint64_t last_serial = 0;
    std::vector<std::weak_ptr<HeldShard>> retired;
  };

  std::shared_ptr<Berth> BerthOf(Client& client, const ModelName& name, int rank);
  void OnPublisherEnded(uint64_t id, const std::string& cause_of_death);
  bool MakeRoom(const ModelName& name, int rank);
  void TakeIn(uint64_t id, std::shared_ptr<HeldShard> shard, std::shared_ptr<Storage> on_gpu,
              Done done);
  void Fail(uint64_t id, const absl::Status& error);
  void OnDiskNews(const ModelName& name, uint64_t version_id, const absl::Status& outcome);

  // These need the lock.
  void Retire(Model& model, uint64_t shard_id, Deferred& after);
  void FreeMemory(Model& model, const v1::Manifest& manifest, Deferred& after);
  void Save(const ModelName& name, uint64_t version_id);
  void ReportDisk(const ModelName& name, uint64_t version_id, const absl::Status& outcome);
  // Of this node's shards. Empty unless all are.
  VersionFolder::Shards InMemory(const v1::Manifest& manifest);

  // Both repeat themselves until the coordinator has answered.
  void SendOffer(uint64_t id);
  void Send(const ModelName& name, v1::CatalogRequest request);

  const Peers& peers_;
  MemoryManager& memory_;
  ThreadPool& threads_;
  BlockingPool& blocking_;
  const Strand outbox_;
  Archive archive_;
  std::stop_source stopping_;

  std::mutex mutex_;
  std::map<uint64_t, Publisher> publishers_;  // By client.
  std::map<uint64_t, Entry> entries_;         // By shard.
  std::map<ModelName, Model> models_;
};

}  // namespace ferry::server
