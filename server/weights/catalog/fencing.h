// Fencing. Only shards of one *run* combine, and a new run ends the one before for good. A run is
// known by a key, which its publishers give:
//
//   run:NAME              from `run=`
//   launch:NAME           from the launcher, or from torch.distributed
//   launch:NAME#ATTEMPT   the same, where the launcher keeps the name when it restarts the job
//   client:ID             a publisher of size 1 with neither
//
// An *attempt* has one process for each rank. The coordinator makes up ATTEMPT for the first that
// comes, and all its later offers repeat it.
#pragma once

#include <deque>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "server/weights/common/instant.h"
#include "server/weights/common/versions.h"

namespace ferry::server {

// The runs of one model.
class Fencing {
 public:
  // Makes the offer's run the current one, and says whether its rank had another publisher there.
  // Mismatch if the run has been fenced. `unused_id` names the attempt, should the offer begin one.
  absl::StatusOr<bool> Admit(const v1::ShardOffer& offer, uint64_t holder_id, uint64_t unused_id,
                             Instant now);

  // Empty before the first.
  const std::string& current() const { return current_.key; }
  bool HasEnded(const std::string& key) const { return ended_.contains(key); }
  bool has_live_publisher() const;

  // As Manifest.runs has them.
  std::vector<std::string> Recent() const;
  // Takes the newest version that a restarted coordinator has heard of so far.
  void Restore(const v1::Manifest& newest);
  // Takes any version, for the processes of the current attempt. One from a disk names none.
  void RestoreRanks(const v1::Manifest& manifest);

  // A publisher that was connected before this coordinator started, and still is.
  void Announce(uint64_t publisher_id, uint64_t holder_id) { announced_[publisher_id] = holder_id; }
  // Returns the ranks that it was the last to publish for.
  std::vector<int> OnPublisherEnded(uint64_t publisher_id, bool has_died, Instant when);
  void OnHolderLost(uint64_t holder_id, Instant now);

 private:
  struct RankSlot {
    uint64_t publisher_id = 0;
    uint64_t holder_id = 0;
    bool has_ended = false;
    uint64_t process_id = 0;
    Instant started = Instant::min();
  };
  struct Run {
    std::string key;
    int rank_count = 0;
    std::map<int, RankSlot> ranks;

    // For an attempt: what tells its own late ranks from those of a relaunch.
    std::string launch;
    bool admits_newcomers = false;
    Instant last_start = Instant::min();  // Of its processes.
    Instant first_exit = kNever;
    Instant last_worker_start = Instant::min();
    Instant last_connection = Instant::min();  // Of their clients.
    Instant first_death = kNever;
  };

  absl::StatusOr<std::string> AttemptOf(const v1::ShardOffer& offer, uint64_t unused_id,
                                        Instant now) const;
  void Begin(std::string key, Instant now);
  void End(const std::string& key);

  std::map<uint64_t, uint64_t> announced_;  // Their holders, by publisher.
  Run current_;
  bool has_had_offer_ = false;
  Run previous_;
  Instant previous_ended_;
  std::set<std::string> ended_;
  std::deque<std::string> ended_in_order_;
};

}  // namespace ferry::server
