// The coordinator's record of weight versions, which the other daemons rebuild after a restart.
// A *holder* is a daemon with a version's published shards. A *label* is the version number that
// the trainer chose; a *serial* is a rising number that the coordinator gives a commit or a drop.
//
// One publish: each rank's daemon offers its shard. The last offer completes the version, and the
// `check` hook compares its shards. OnChecked() commits it under the next serial, and `send` tells
// each holder what to save and free. Readers whose Find was waiting then get the manifest.
#pragma once

#include <deque>
#include <functional>
#include <list>
#include <map>
#include <set>

#include "core/limits.h"
#include "proto/node.pb.h"
#include "server/runtime/deferred.h"
#include "server/weights/catalog/model_versions.h"
#include "server/weights/catalog/reader_table.h"
#include "server/weights/catalog/relay_table.h"
#include "server/weights/catalog/users.h"
#include "server/weights/common/mark_log.h"

namespace ferry::server {

// A state machine with no thread, clock, lock or socket, for one caller at a time. CatalogService
// runs it in the daemon, and tests/simulation under faults.
class Catalog {
 public:
  struct Options {
    MemberId member_id = {};  // The id of the coordinator's own daemon, or of the Ledger.
    // New serials exceed this one, and every serial that a daemon reports.
    uint64_t last_serial = 0;
    // Both start at the Hello of the coordinator's own daemon. During `settling`, offers, drops
    // and marks are held so that the other daemons can report what they have. During `rebuilding`,
    // readers wait for holders that are known to be missing.
    Period settling = {};
    Period rebuilding = {};
    bool has_ledger = false;  // Only errors differ.
  };
  struct Hooks {
    // Asks for a call of OnMemberLost() if the member is lost.
    std::function<void(const v1::Member&)> watch;
    // The owner retries the update while IsDue(), and calls OnDelivered() once the member answers.
    std::function<void(const v1::Member&, const v1::CatalogUpdate&)> send;
    // The owner calls OnChecked() later, in the order of these calls for each model. To keep that
    // order, this hook is called directly and not through `Step::after`.
    std::function<void(const ModelName&, const v1::Manifest&)> check;
  };
  // The time of an event. Hooks and replies go to `after`, to run once the caller has unlocked.
  struct Step {
    Instant now;
    Deferred& after;
  };

  Catalog(Options options, Hooks hooks);

  void Serve(const v1::CatalogRequest& request, WeightsReply reply, Step step);
  void OnChecked(const ModelName& name, VersionId version_id,
                 const absl::StatusOr<ModelVersions::Contents>& contents, Step step);
  bool IsDue(MemberId member_id, uint64_t sequence) const;
  void OnDelivered(MemberId member_id, uint64_t sequence,
                   const absl::StatusOr<v1::WeightsResponse>& answer, Step step);
  // `may_be_alive`: the member has stopped answering, but is not known to have exited.
  void OnMemberLost(MemberId member_id, const std::string& cause, bool may_be_alive, Step step);

  // Tick() is due at next_tick().
  Instant next_tick() const;
  void Tick(Step step);

  // Whether any daemon has yet to acknowledge an update.
  bool has_undelivered() const;
  void Describe(google::protobuf::RepeatedPtrField<v1::ModelStatus>& models) const;
  // Null if the model has no version.
  const CommittedVersion* NewestOf(const ModelName& name) const;
  uint64_t last_serial() const { return last_serial_; }
  const DropLog& drops() const { return drops_; }
  const MarkLog& marks() const { return marks_; }
  // The number of models that have any state here.
  int64_t size() const { return std::ssize(models_); }

  // Fails all waiting requests, and all later ones.
  void Stop(Step step);

 private:
  static constexpr size_t kPageBytes = 16 * kMiB;

  // A drop that waits for the daemons' answers.
  struct Dropping {
    ModelName name;
    absl::StatusOr<v1::WeightsResponse> response;
    WeightsReply reply;
    int unanswered_count = 0;
    std::set<MemberId> holder_ids;
    std::set<std::string> missed_nodes;  // Nodes of holders that may still have a dropped version.
    bool is_on_own_disk = false;
    bool is_of_whole_model = false;
    std::set<MemberId> user_ids;
    std::set<std::string> silent_nodes;  // Silent users, which may still serve their copies.
  };
  // A change of marks that waits for the answers of our own daemon and the version's holders.
  struct Marking {
    std::string subject;  // As in "the tag 'best' of model 'policy'".
    v1::WeightsResponse response;
    WeightsReply reply;
    std::set<MemberId> awaited_ids;
    std::set<MemberId> holder_ids;
    std::set<std::string> missed_nodes;  // Holders that may come back without the change.
    bool is_on_own_disk = false;
  };

  struct Outgoing {
    v1::CatalogUpdate update;
    std::shared_ptr<Dropping> dropping;
    std::shared_ptr<Marking> marking;
    // Replies to send once `update` has been delivered.
    std::vector<std::pair<WeightsReply, absl::StatusOr<v1::WeightsResponse>>> held_replies;
    ManifestPointer whole_manifest;  // If `update` has a brief one.
  };
  struct Session {
    v1::Member member;
    bool has_state_dir = false;
    bool has_greeted = false;
    uint64_t id = 0;
    uint64_t last_sequence = 0;
    // The shard last offered, so that a retried offer takes effect only once.
    ShardId last_shard_id = {};
    std::deque<Outgoing> outbox;
    bool is_sending = false;
  };
  // A Find that is held.
  struct Lookup {
    v1::CatalogRequest::Find request;
    WeightsReply reply;
    Instant held_until;
    Instant waits_until;
  };
  // An AwaitDisk or an AwaitReaders that is held.
  struct Watch {
    v1::CatalogRequest request;
    WeightsReply reply;
    Instant held_until;
  };

  struct Model {
    ModelVersions versions;
    std::list<Lookup> lookups;
    std::list<Watch> watches;
    Instant alarm = kNever;
    // The lookups are looked at again only at this time, or once `versions` has another revision.
    Instant lookups_due = kNever;
    uint64_t reviewed_revision = 0;
  };

  absl::StatusOr<v1::WeightsResponse> Greet(const v1::CatalogRequest& request, Step step);
  Session& SessionOf(const v1::Member& member, Step step);
  void RestoreUser(v1::ModelUser user, Step step);
  // If no version is listed: a node that has saved some.
  std::optional<std::string> UnheardHolderOf(const ModelName& name) const;
  absl::StatusOr<v1::WeightsResponse> Record(const v1::CatalogRequest& request, Step step);
  absl::StatusOr<v1::WeightsResponse> Report(const ModelName& name,
                                             v1::CatalogRequest::Report report,
                                             const Session& session, Step step);
  absl::Status Offer(const ModelName& name, const v1::ShardOffer& offer, Session& session,
                     Step step);
  absl::StatusOr<v1::WeightsResponse> List(const ModelName& name,
                                           const std::string& page_token) const;
  void Drop(const ModelName& name, const v1::DropVersionsRequest& request, WeightsReply reply,
            Step step);
  void Settle(Dropping& dropping, const Session& session, bool may_have_it, Step step);
  absl::Status MissedHoldersError(const ModelName& name) const;
  // For errors: where the next coordinator would look for a record, and what to do about its lack.
  const char* own_store() const { return options_.has_ledger ? "in etcd" : "on a disk"; }
  const char* store_remedy() const {
    return options_.has_ledger ? "bring etcd back" : "give the coordinator a --state_dir";
  }

  // catalog_marks.cc
  void AddMark(const ModelName& name, const v1::CatalogRequest::AddMark& request,
               WeightsReply reply, Step step);
  void Untag(const ModelName& name, const v1::CatalogRequest::Untag& request, WeightsReply reply,
             Step step);
  std::vector<v1::Mark> RemovalsOf(const ModelName& name,
                                   absl::FunctionRef<bool(const v1::Mark&)> is_meant);
  std::shared_ptr<Marking> NewMarking(const ModelName& name, const v1::Mark& mark,
                                      WeightsReply reply);
  void Spread(const std::vector<v1::Mark>& marks, const std::shared_ptr<Marking>& marking,
              Step step);
  void Settle(Marking& marking, const Session& session, bool is_on_disk, bool may_lack_it,
              Step step);

  // catalog_watches.cc
  void StartWatch(const v1::CatalogRequest& request, WeightsReply reply, Step step);
  bool Answer(const ModelName& name, Watch& watch, Model& model, Step step);
  bool KnowsAllReaders(const ModelName& name, Instant now) const;
  v1::WeightsResponse ListReaders(const ModelName& name) const;

  void NoteSerial(uint64_t serial);

  Model& ModelOf(const ModelName& name);
  void Tell(MemberId member_id, Outgoing outgoing);
  void TellKeeper(MemberId member_id, const v1::ModelUser& user);
  void Review(ModelName name, Step step);
  bool Answer(const ModelName& name, Lookup& lookup, Model& model, Step step);
  void Flush(Step step);

  const Options options_;
  const Hooks hooks_;
  Instant settled_at_ = kNever;
  Instant rebuilt_at_ = kNever;
  bool is_stopped_ = false;
  uint64_t last_serial_;
  uint64_t last_id_;  // The last session id or update sequence number given out.

  std::map<MemberId, Session> sessions_;
  std::map<uint64_t, MemberId> member_ids_;  // By session.
  std::set<MemberId> have_news_;             // Members whose outbox Flush() must look at.
  std::vector<std::pair<v1::CatalogRequest, WeightsReply>> held_until_settled_;
  std::map<ModelName, Model> models_;
  std::set<std::pair<Instant, ModelName>> alarms_;
  DropLog drops_;
  MarkLog marks_;
  ReaderTable readers_;
  Users users_;
  RelayTable relays_;
  // Nodes that missed a drop which the coordinator could not record on disk, until they reconnect.
  std::map<ModelName, std::set<std::string>> missed_nodes_;
  std::deque<Instant> manifests_asked_at_;  // The last few times.
};

}  // namespace ferry::server
