// Fencing keeps a stale trainer's shards out of new versions. Only shards of one *run* combine, and
// a new run *fences* (permanently ends) the previous run. A run is identified by a key:
//
//   run:NAME               from `run=`
//   launch:NAME            from the launcher, or from torch.distributed
//   launch:NAME\nNONCE     an *attempt* of a launch that keeps its name when it restarts
//   client:ID              a publisher of size 1 with neither
//
// The processes of an attempt agree on NONCE through their first version. They offer that version
// under the launch's key, and it commits only if they were all alive at the same time
// (v1::RollCall). The version's id becomes the nonce, and no other process can join the attempt.
#pragma once

#include <deque>
#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "server/weights/common/versions.h"

namespace ferry::server {

// The runs of one model.
class Fencing {
 public:
  std::string KeyOf(const v1::ShardOffer& offer) const;
  // Whether the offer's process needs an attempt and does not belong to one yet.
  bool MustAgree(const v1::ShardOffer& offer) const;

  // Makes the offer's run the current one. Returns whether the offer replaces another publisher of
  // its rank, or Mismatch if the run has been fenced. An offer that must agree ends its launch's
  // current attempt only if a process of that attempt has died.
  absl::StatusOr<bool> Admit(const v1::ShardOffer& offer, MemberId holder_id);

  // Begins the attempt whose first version is `first`. `publisher_ids` is indexed by rank.
  void BeginAttempt(const v1::Manifest& first, std::span<const ClientId> publisher_ids);

  // The current run's key. Empty before the first run.
  const std::string& current() const { return current_.key; }
  bool HasEnded(const std::string& key) const { return ended_.contains(key); }
  bool HasRank(int rank) const { return current_.ranks.contains(rank); }
  bool has_live_publisher() const;

  // The keys for Manifest.runs: recently ended runs, and then the current run.
  std::vector<std::string> Recent() const;
  // After a coordinator restart, restores the runs from the newest version reported so far.
  void Restore(const v1::Manifest& newest);
  // Restores the processes of the version's attempt. A manifest read from disk lists none.
  void RestoreAttempt(const v1::Manifest& manifest);

  // Records a connected publisher that has no rank in the current run yet.
  void Announce(ClientId publisher_id, MemberId holder_id) { announced_[publisher_id] = holder_id; }
  // Returns the ranks of the current run whose latest publisher this was.
  std::vector<int> OnPublisherEnded(ClientId publisher_id, bool has_died);
  void OnHolderLost(MemberId holder_id);

 private:
  // The latest process to publish as a rank.
  struct Publisher {
    ClientId id = {};
    MemberId holder_id = {};
    bool has_ended = false;
    bool has_died = false;
  };
  struct Run {
    std::string key;
    int rank_count = 0;
    std::map<int, Publisher> ranks;
    bool has_successor = false;  // A process outside this attempt has offered under its launch.
  };
  struct Attempt {
    std::string key;
    int rank_count = 0;
    std::set<uint64_t> process_ids;
  };

  void EndAttemptIfRestarted();
  void Begin(std::string key);
  void End(const std::string& key);

  Run current_;
  bool has_had_offer_ = false;
  std::map<ClientId, MemberId> announced_;  // Each publisher's holder.
  std::deque<Attempt> attempts_;            // The last few, newest first.
  std::set<std::string> ended_;
  std::deque<std::string> ended_in_order_;
};

absl::Status FencedError(int rank);

}  // namespace ferry::server
