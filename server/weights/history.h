#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include <algorithm>
#include "proto/peer_weights.pb.h"
#include "server/runtime/event_loop.h"
#include "server/weights/model_name.h"

namespace ferry::server {

// The committed versions in a ledger: which are whole, which to save, and which to let go.
//
// All holders save the same version, and only then the newest one again. On their own, holders
// whose disks are slower than the trainer would each skip different ones, and none would be whole.
// A version that is past `keep` but may be the newest on all disks is *shelved*: it leaves memory,
// and stays on the disks.
class History {
 public:
  using Clock = EventLoop::Clock;
  using Tell = std::function<void(const v1::Member& holder, const v1::Verdict&)>;

  History(ModelName name, uint64_t coordinator_id, Tell tell)
      : name_(std::move(name)), coordinator_id_(coordinator_id), tell_(std::move(tell)) {}

  bool empty() const { return versions_.empty() && dropped_.empty(); }

  void Add(const v1::Manifest& committed);
  // A holder that has missed the verdict offers its shard again.
  bool ConfirmIfCommitted(const v1::ShardOffer& offer);
  // `holder` is an index into the manifest's.
  void Restore(const v1::Manifest& manifest, int holder, bool on_disk);
  void OnDiskReport(const v1::CatalogRequest::DiskReport& report);
  void OnHolderLost(const v1::Member& holder, const std::string& loss);

  // Repeats a save that has failed, if that is due, and returns when it next will be.
  Clock::time_point Retry(Clock::time_point now);

  // Returns what it has dropped. Telling the daemons is left to the caller.
  std::vector<v1::VersionInfo> Drop(std::optional<int64_t> label);
  std::vector<v1::VersionInfo> List() const;

  // The newest match that can be fetched, or failing that, the newest that cannot.
  struct Match {
    std::optional<v1::Manifest> manifest;
    bool is_usable = false;
    bool newer_may_return = false;  // One lacks only holders that have yet to be heard from.
  };
  Match Find(const v1::CatalogRequest::Find& request) const;
  const v1::VersionInfo* newest() const;

 private:
  enum class Disk { kLacksIt, kUnknown, kWriting, kHasIt };
  struct Version {
    bool Any(Disk disk) const { return std::ranges::count(disks, disk) > 0; }
    bool is_on_disk() const { return std::ranges::count(disks, Disk::kHasIt) == std::ssize(disks); }
    std::optional<int> IndexOf(uint64_t member_id) const;
    v1::VersionInfo Describe() const;

    v1::Manifest manifest;
    std::vector<Disk> disks;              // By holder.
    std::map<int, std::string> absences;  // Why, by holder.
    std::set<int> unheard;                // Those of them that this coordinator has never had.
  };
  using News = std::map<uint64_t, std::pair<v1::Member, v1::Verdict>>;  // By member.

  v1::Verdict& NewsFor(const v1::Member& holder, News& news) const;
  void Review(News news);
  void StartSaving(News& news);
  void RetireOld(News& news);

  const ModelName name_;
  const uint64_t coordinator_id_;
  const Tell tell_;

  std::map<uint64_t, Version> versions_;  // By serial.
  std::set<uint64_t> dropped_;            // The ids of those that an absent holder may bring back.
  uint64_t failed_serial_ = 0;            // Of the last save, if it has failed.
  Clock::time_point next_try_ = Clock::time_point::max();
};

}  // namespace ferry::server
