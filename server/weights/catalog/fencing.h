// Fencing. Only shards of one *run* combine, and a new run ends the one before for good. A run is
// known by a key:
//
//   run:NAME               from `run=`
//   launch:NAME            from the launcher, or from torch.distributed
//   launch:NAME\nNONCE     an *attempt* of a launch that keeps its name when it restarts
//   client:ID              a publisher of size 1 with neither
//
// The processes of an attempt agree on NONCE through their first version. They offer it under the
// launch's key, and it commits only if they were all there at once (v1::RollCall). Its id is the
// nonce, and no other process can join the attempt afterwards.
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
  // Whether the offer's process is of no attempt yet, and needs to be.
  bool MustAgree(const v1::ShardOffer& offer) const;

  // Makes the offer's run the current one, and says whether its rank had another publisher there.
  // Mismatch if the run has been fenced. An offer that must agree ends its launch's attempt only
  // if a process of that has died.
  absl::StatusOr<bool> Admit(const v1::ShardOffer& offer, uint64_t holder_id);

  // Begins the attempt whose first version this is. `publisher_ids` are by rank.
  void BeginAttempt(const v1::Manifest& first, std::span<const uint64_t> publisher_ids);

  // Empty before the first.
  const std::string& current() const { return current_.key; }
  bool HasEnded(const std::string& key) const { return ended_.contains(key); }
  bool HasRank(int rank) const { return current_.ranks.contains(rank); }
  bool has_live_publisher() const;

  // As Manifest.runs has them.
  std::vector<std::string> Recent() const;
  // Takes the newest version that a restarted coordinator has heard of so far.
  void Restore(const v1::Manifest& newest);
  // Takes any version, for the processes of its attempt. One from a disk names none.
  void RestoreAttempt(const v1::Manifest& manifest);

  // A publisher that is connected, and has no rank in the current run yet.
  void Announce(uint64_t publisher_id, uint64_t holder_id) { announced_[publisher_id] = holder_id; }
  // Returns the ranks of the current run that it was the last to publish for.
  std::vector<int> OnPublisherEnded(uint64_t publisher_id, bool has_died);
  void OnHolderLost(uint64_t holder_id);

 private:
  struct RankSlot {
    uint64_t publisher_id = 0;
    uint64_t holder_id = 0;
    bool has_ended = false;
    bool has_died = false;
  };
  struct Run {
    std::string key;
    int rank_count = 0;
    std::map<int, RankSlot> ranks;
    bool has_successor = false;  // A process has come that is not of this attempt.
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
  std::map<uint64_t, uint64_t> announced_;  // Their holders, by publisher.
  std::deque<Attempt> attempts_;            // The last few, newest first.
  std::set<std::string> ended_;
  std::deque<std::string> ended_in_order_;
};

absl::Status FencedError(int rank);

}  // namespace ferry::server
