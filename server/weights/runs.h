#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "proto/peer_weights.pb.h"
#include "server/runtime/event_loop.h"

namespace ferry::server {

// An offer, as the coordinator has it.
struct Arrival {
  v1::ShardOffer offer;
  EventLoop::Clock::time_point connected;  // Its publisher.
  EventLoop::Clock::time_point published;
  std::optional<EventLoop::Clock::time_point> died;
};

// Says which shards of one model may combine. docs/weights.md gives the rules.
class Runs {
 public:
  // Whether a shard that is still pending must now go.
  using IsStale = std::function<bool(const Arrival&)>;

  // Mismatch if a newer run has fenced the shard's own. The result refers to this and to `arrival`.
  absl::StatusOr<IsStale> Admit(const Arrival& arrival);

  bool has_begun() const { return current_.has_value(); }
  void OnCommit(int64_t version);

  // As Manifest.runs has them.
  std::vector<std::string> Recent() const;
  void Restore(const v1::Manifest& newest_so_far);

  // Returns the ranks that it was the last to publish for.
  std::vector<int> OnPublisherEnded(uint64_t publisher_id);

 private:
  using Name = std::pair<std::string, std::string>;  // The run, or else the launch.

  struct Seat {
    uint64_t publisher_id = 0;
    bool has_ended = false;
    bool has_committed = false;
  };

  void Begin(Name name, EventLoop::Clock::time_point now);
  void Fence(int rank, const Seat& seat);
  bool IsFenced(const Arrival& arrival) const;
  bool RollsBack(const v1::ShardOffer& offer) const;

  std::optional<Name> current_;
  bool is_only_restored_ = true;  // No shard has come since the coordinator started.
  int rank_count_ = 0;
  std::map<int, Seat> seats_;  // By rank.
  std::optional<int64_t> last_version_;
  std::map<Name, EventLoop::Clock::time_point> ended_runs_;
  std::set<std::pair<uint64_t, int>> fenced_;  // Publishers that live on, with their ranks.
};

}  // namespace ferry::server
