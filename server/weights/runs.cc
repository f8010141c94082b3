#include "server/weights/runs.h"

#include <algorithm>

namespace ferry::server {

absl::StatusOr<Runs::IsStale> Runs::Admit(const Arrival& arrival) {
  const v1::ShardOffer& offer = arrival.offer;
  if (IsFenced(arrival)) {
    return MismatchError(
        absl::StrFormat("a newer run has taken over from that of rank %d; stop this process, or "
                        "publish under a run that has not been used",
                        offer.rank()),
        {offer.rank()});
  }
  is_only_restored_ = false;
  const bool is_named = !offer.run().empty();
  const Name name(offer.run(), is_named ? "" : offer.launch());
  const bool begins_run = name != current_ || (!is_named && RollsBack(offer));
  if (begins_run) Begin(name, arrival.published);
  if (std::exchange(rank_count_, offer.rank_count()) != offer.rank_count()) seats_.clear();

  Seat& seat = seats_[offer.rank()];
  const bool is_new = seat.publisher_id != offer.publisher_id();
  const bool replaces_veteran = is_new && seat.has_committed;
  if (is_new && !is_named) Fence(offer.rank(), seat);
  if (is_new) seat = {offer.publisher_id()};

  return [this, &arrival, begins_run, is_named, replaces_veteran](const Arrival& other) {
    if (begins_run || IsFenced(other)) return true;
    if (other.offer.rank() == arrival.offer.rank() &&
        other.offer.publisher_id() != arrival.offer.publisher_id()) {
      return true;
    }
    if (is_named) return false;
    if (other.died && *other.died < arrival.connected) return true;
    // It was computed together with the rank that has now been replaced.
    const auto its_seat = seats_.find(other.offer.rank());
    return replaces_veteran && its_seat != seats_.end() && its_seat->second.has_committed &&
           other.published < arrival.connected;
  };
}

void Runs::OnCommit(int64_t version) {
  last_version_ = version;
  for (auto& [rank, seat] : seats_) seat.has_committed = true;
}

std::vector<std::string> Runs::Recent() const {
  constexpr size_t kMostEnded = 16;
  std::multimap<EventLoop::Clock::time_point, Name> by_time;
  for (const auto& [name, time] : ended_runs_) by_time.emplace(time, name);
  while (by_time.size() > kMostEnded) by_time.erase(by_time.begin());
  if (current_) by_time.emplace(EventLoop::Clock::time_point::max(), *current_);
  std::vector<std::string> recent;
  for (const auto& [time, name] : by_time) {
    recent.push_back(name.first.empty() ? "launch:" + name.second : "run:" + name.first);
  }
  return recent;
}

void Runs::Restore(const v1::Manifest& newest_so_far) {
  std::vector<Name> names;
  for (const std::string& run : newest_so_far.runs()) {
    const std::string name = run.substr(run.find(':') + 1);
    names.push_back(run.starts_with("run:") ? Name(name, "") : Name("", name));
  }
  if (names.empty()) return;
  const Name own = names.back();
  const auto now = EventLoop::Clock::now();
  for (const Name& name : names) {
    // A launch's name may be used again, so the current one may be a later one.
    if (name != own && (is_only_restored_ || name != current_ || !name.first.empty())) {
      ended_runs_.try_emplace(name, now);
    }
  }
  if (is_only_restored_ ||
      (current_ != own && !current_->first.empty() && ended_runs_.contains(*current_))) {
    Begin(own, now);
    ended_runs_.erase(own);
  } else if (current_ != own && !own.first.empty()) {
    ended_runs_.try_emplace(own, now);
  }
}

std::vector<int> Runs::OnPublisherEnded(uint64_t publisher_id) {
  std::erase_if(fenced_, [&](const auto& entry) { return entry.first == publisher_id; });
  std::vector<int> ranks;
  for (auto& [rank, seat] : seats_) {
    if (seat.publisher_id != publisher_id) continue;
    seat.has_ended = true;
    ranks.push_back(rank);
  }
  return ranks;
}

void Runs::Begin(Name name, EventLoop::Clock::time_point now) {
  if (current_ && current_ != name) ended_runs_[*current_] = now;
  if (current_ && current_->first.empty()) {
    for (const auto& [rank, seat] : seats_) Fence(rank, seat);
  }
  current_ = std::move(name);
  seats_.clear();
  last_version_.reset();
}

void Runs::Fence(int rank, const Seat& seat) {
  if (seat.publisher_id != 0 && !seat.has_ended) fenced_.emplace(seat.publisher_id, rank);
}

bool Runs::IsFenced(const Arrival& arrival) const {
  const v1::ShardOffer& offer = arrival.offer;
  if (!offer.run().empty()) return ended_runs_.contains({offer.run(), ""});
  // A later launch may have the same name.
  const auto ended = ended_runs_.find({"", offer.launch()});
  return fenced_.contains({offer.publisher_id(), offer.rank()}) ||
         (ended != ended_runs_.end() && arrival.connected < ended->second);
}

// A newcomer that goes back to an earlier step has restarted from a checkpoint, and so have its
// peers. One that goes on may have survivors beside it.
bool Runs::RollsBack(const v1::ShardOffer& offer) const {
  return last_version_ && offer.version() <= *last_version_ &&
         std::ranges::none_of(seats_, [&](const auto& entry) {
           return entry.second.publisher_id == offer.publisher_id();
         });
}

}  // namespace ferry::server
