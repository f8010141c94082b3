#pragma once

#include <list>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "server/weights/history.h"
#include "server/weights/model_name.h"
#include "server/weights/runs.h"
#include "server/weights/version_layout.h"

namespace ferry::server {

// The coordinator's record of one model: its versions, and those that still wait for ranks. It has
// no thread, clock or lock of its own. What others must hear of goes to `tell`.
class Ledger {
 public:
  using Clock = EventLoop::Clock;
  using Tell = History::Tell;

  // Its serials come after `last_serial`.
  Ledger(ModelName name, uint64_t coordinator_id, uint64_t last_serial, Tell tell)
      : name_(std::move(name)),
        coordinator_id_(coordinator_id),
        tell_(std::move(tell)),
        history_(name_, coordinator_id, tell_),
        last_serial_(last_serial) {}

  // Whether a new one would do as well.
  bool is_blank() const { return history_.empty() && pending_.empty() && !runs_.has_begun(); }

  // Requires a rank within its count. If this was the last, it returns a manifest to check the
  // layouts of, and then to Conclude().
  std::optional<v1::Manifest> Offer(Arrival arrival, Clock::time_point deadline);
  void Conclude(v1::Manifest manifest, const absl::StatusOr<const VersionLayout*>& layout);

  // Does what is due, such as failing the versions that are late, and returns when more will be.
  Clock::time_point Expire(Clock::time_point now);

  void Withdraw(uint64_t shard_id);
  void OnPublisherEnded(const v1::CatalogRequest::PublisherEnded& ended, Clock::time_point now);
  void OnHolderLost(const v1::Member& holder, const std::string& cause);
  // `holder` is an index into the manifest's.
  void Restore(const v1::Manifest& manifest, int holder, bool on_disk);
  void OnDiskReport(const v1::CatalogRequest::DiskReport& report) { history_.OnDiskReport(report); }

  // Returns what it has dropped. Telling the daemons is left to the caller.
  std::vector<v1::VersionInfo> Drop(std::optional<int64_t> version);

  std::vector<v1::VersionInfo> List() const { return history_.List(); }

  struct Finding : History::Match {
    // A match has all its ranks, and is about to commit or fail.
    bool is_imminent = false;
    // A Timeout if there is reason to wait, and otherwise NotFound.
    absl::Status otherwise;
  };
  Finding Find(const v1::CatalogRequest::Find& request) const;

 private:
  struct Pending {
    bool is_complete() const { return std::ssize(shards) == rank_count; }
    std::vector<int> MissingRanks() const;

    uint64_t id = 0;
    int64_t version = 0;
    int rank_count = 0;
    Clock::time_point deadline;
    std::map<int, Arrival> shards;  // By rank.
  };
  // Fails the pending shards for which `judge` gives an error.
  void FailWhere(absl::FunctionRef<absl::Status(const Pending&, const Arrival&)> judge);
  void Fail(const v1::ShardOffer& offer, const absl::Status& error, bool is_fenced = false);
  bool IsPending(const v1::ShardOffer& offer) const;
  absl::Status CheckFits(const v1::ShardOffer& offer, const Pending& pending);
  v1::Manifest ManifestOf(const Pending& pending) const;

  const ModelName name_;
  const uint64_t coordinator_id_;
  const Tell tell_;
  Runs runs_;
  std::list<Pending> pending_;  // Oldest first.
  History history_;
  uint64_t last_serial_;
  // By publisher, rank and label: those that have run ahead under one label since the last commit,
  // so that their shards of that label may be of any step.
  std::map<std::tuple<uint64_t, int, int64_t>, absl::Status> out_of_step_;
  std::string last_failure_;  // Since the last commit, for readers who wonder.
};

}  // namespace ferry::server
