// One daemon's weight sync records: its pending shards, its parts of committed versions, its
// readers, and the drops and marks it knows of. It reports these to the coordinator as *news*, and
// turns the coordinator's updates into actions. A version leaves the disk only when an update says
// so.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "server/weights/common/drop_log.h"
#include "server/weights/common/mark_log.h"
#include "server/weights/common/user_table.h"
#include "server/weights/common/version_search.h"
#include "server/weights/store/local_readers.h"

namespace ferry::server {

// A state machine with no thread, clock, lock or socket, for one caller at a time. ShardStore runs
// it in the daemon, with the bytes, and tests/simulation under faults.
class Inventory {
 public:
  // This daemon's part of a committed version.
  struct Part {
    std::vector<ShardId> ShardIds() const;

    ModelName name;
    ManifestPointer manifest;
    int holder = 0;  // This daemon's index among the manifest's holders.
  };
  // For the caller to do, in this order.
  struct Actions {
    enum class Files { kStay, kErase, kSetAside };
    struct Release {
      Part part;
      Files files = Files::kStay;
      bool is_dropped = false;  // Fetches that read it must stop.
    };
    std::vector<Release> releases;  // Their memory can go.
    std::vector<v1::Drop> drops;    // The cached copies that they cover must go.
    bool must_record_drops = false;
    bool must_record_marks = false;
    std::vector<Part> saves;  // Each is answered with OnSaved().
    // How publishes have ended, by shard. The memory of one that has failed can go.
    std::vector<std::pair<ShardId, absl::StatusOr<ManifestPointer>>> outcomes;
  };

  Inventory(v1::Member self, bool has_state_dir)
      : self_(std::move(self)), has_state_dir_(has_state_dir) {}

  // Restores what is on disk; call these first. Call OnVerified() for each part once it is checked.
  void Load(Part part);
  void Load(const v1::StoredDrops& stored);
  void Load(const v1::StoredMarks& stored);
  void NoteSerial(uint64_t serial) { last_serial_ = std::max(last_serial_, serial); }

  // A shard is pending from Add() until its outcome, and is offered once it is Ready().
  void Add(const ModelName& name, v1::ShardOffer offer, Instant now);
  void Ready(ShardId shard_id);
  Actions Fail(ShardId shard_id, const absl::Status& error);
  // So that a publisher that never waits for its tasks still learns that its run is over.
  absl::Status CheckNotFenced(const ModelName& name, const v1::ShardOffer& offer) const;
  void OnPublisherEnded(ClientId publisher_id, const std::string& cause_of_death);
  // OK unless the shard's publisher had ended before the other ranks' publishers appeared.
  absl::Status AnswerRollCall(ShardId shard_id, const Coming& others, uint64_t process_set);

  struct Backlog {
    int count = 0;
    Instant oldest = kNever;
    bool is_stuck = false;  // The coordinator is silent, or the last publish failed.
  };
  Backlog BacklogOf(const ModelName& name, int rank) const;
  // Gives up all but the newest `count` of a rank's pending shards, or asks the coordinator to.
  Actions TrimBacklog(const ModelName& name, int rank, int count);

  void OnSaved(VersionId version_id, const absl::Status& outcome);
  Actions OnVerified(VersionId version_id, const absl::Status& outcome);
  void OnCached(const ModelName& name, const v1::VersionInfo& info);
  // As in LocalReaders.
  absl::Status SetReader(const v1::ClientReader& state);
  void OnReaderEnded(ClientId client_id) { EnqueueReaders(readers_.OnClientEnded(client_id)); }
  const LocalReaders& readers() const { return readers_; }

  // The daemon is shutting down, and so may the coordinator be. From now on it saves unasked.
  Actions Drain();

  // Sends a new Hello, since the coordinator may have forgotten this daemon.
  void Rejoin() { needs_hello_ = true; }
  bool is_unanswered() const { return is_unanswered_; }
  bool has_news() const { return needs_hello_ || (session_id_ != 0 && !outbox_.empty()); }
  // Each request is answered with OnAnswer() before the next is taken. After Unavailable, pause.
  std::optional<v1::CatalogRequest> NextRequest(Instant now);
  Actions OnAnswer(const absl::StatusOr<v1::WeightsResponse>& answer);
  // Unavailable if the update belongs to another session.
  absl::StatusOr<Actions> Hear(const v1::CatalogUpdate& update);

  const DropLog& drops() const { return drops_; }
  // For `must_record_drops`.
  v1::StoredDrops DropsToRecord() const;
  // For `must_record_marks`.
  v1::StoredMarks MarksToRecord() const;
  // Adds the versions that may be served with no coordinator, applies the rollbacks, and removes
  // dropped versions from `local.cached`. A version loaded from disk counts only once a coordinator
  // has confirmed it, since it may have been dropped while this daemon was down.
  void AddTo(const ModelName& name, VersionSearch::Local& local) const;
  std::vector<VersionId> VersionIdsOf(const ModelName& name) const;
  // The error, for each model whose last publish here did not commit.
  const std::map<ModelName, std::string>& failures() const { return failures_; }

 private:
  struct Publisher {
    std::set<ModelName> models;
    bool is_only_guest = true;
    // By model, launch and run.
    std::map<std::tuple<ModelName, std::string, std::string>, absl::Status> fenced;
    std::map<ModelName, uint64_t> bound_to_process_set;  // As in v1::ShardOffer.
    Instant last_publish;
    // Set to `last_publish`, since a daemon that was frozen learns of the end only much later.
    std::optional<Instant> ended;
    std::string cause_of_death;
  };
  struct Pending {
    ModelName name;
    v1::ShardOffer offer;
    std::shared_ptr<Publisher> publisher;
    Instant published;
    uint64_t number = 0;  // In the order of publishing.
    bool is_ready = false;
    bool was_sent = false;  // If so, only a coordinator knows whether it committed.
    bool is_withdrawn = false;
    uint64_t answered_process_set = 0;  // Of its roll call.
    // The session and the last known serial when the offer was first sent.
    uint64_t first_session_id = 0;
    uint64_t first_serial = 0;
  };
  struct Version {
    Part part;
    bool is_in_memory = false;
    v1::DiskState disk = v1::DISK_STATE_NONE;
    absl::Status save_error;
    bool is_confirmed = false;   // By a coordinator, since this daemon started.
    bool is_known = false;       // To the session's coordinator, so a report needs no manifest.
    bool was_announced = false;  // With its manifest, in this session.
    bool is_saved_unasked = false;
    bool is_manifest_wanted = false;  // The coordinator has answered a brief one.
  };
  // Offers and most reports are filled in only as they are sent, so that they are not stale.
  using News = v1::CatalogRequest;

  void Enqueue(const ModelName& name, News news);
  void EnqueueOffer(const Pending& pending);
  void EnqueueReport(const Version& version);
  void EnqueueGone(const Version& version, v1::DiskState disk, const absl::Status& error);
  void EnqueueReaders(const LocalReaders::Changes& changes);
  bool FillIn(News& news, Instant now);
  void BeginSession(uint64_t session_id);
  std::vector<const Pending*> PendingInOrder() const;

  void Fail(ShardId shard_id, const absl::Status& error, Actions& actions);
  void Commit(const ModelName& name, const v1::Manifest& manifest, Actions& actions);
  void Save(Version& version, Actions& actions);
  void Shelve(Version& version, Actions& actions);
  void Remove(VersionId version_id, Actions::Files files, bool is_dropped, Actions& actions);
  void Learn(const v1::Drop& drop, Actions& actions);
  bool Learn(const v1::Mark& mark);
  void Uncache(const v1::Drop& drop, Actions& actions);

  const v1::Member self_;
  const bool has_state_dir_;
  bool is_draining_ = false;
  uint64_t last_serial_ = 0;
  DropLog drops_;
  MarkLog marks_;
  UserTable users_;
  LocalReaders readers_;

  std::map<ClientId, std::shared_ptr<Publisher>> publishers_;  // The live ones.
  std::map<ShardId, Pending> pending_;
  uint64_t published_count_ = 0;
  std::map<VersionId, Version> versions_;
  std::deque<std::pair<ModelName, VersionId>> cached_;  // The last few versions.
  std::map<ModelName, std::string> failures_;

  bool needs_hello_ = false;
  bool is_unanswered_ = false;  // The last request got no answer.
  uint64_t session_id_ = 0;
  uint64_t sent_sequence_ = 0;
  uint64_t heard_sequence_ = 0;
  std::deque<News> outbox_;
  News in_flight_;
};

}  // namespace ferry::server
