#include "server/weights/catalog/fencing.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace ferry::server {
namespace {

constexpr size_t kMostEnded = 4096;
constexpr size_t kMostEndedInManifest = 16;

// torchrun's agents pass a barrier just before they start their workers, and stop them before they
// start others. A worker whose agent has ended finds that out itself. What is left is one whose
// agent the rest have given up on, 15 s after a heartbeat that came at most 5 s before the worker
// started.
constexpr std::chrono::seconds kMostStartSkew(10);

absl::Status FencedError(const v1::ShardOffer& offer) {
  return MismatchError(
      absl::StrFormat("a newer run has taken over from that of rank %d; stop this process, or "
                      "publish under a run that has not been used",
                      offer.rank()),
      {offer.rank()});
}

std::string KeyOf(const v1::ShardOffer& offer) {
  if (!offer.run().empty()) return "run:" + offer.run();
  if (!offer.launch().empty()) return "launch:" + offer.launch();
  return absl::StrCat("client:", offer.publisher_id());
}

}  // namespace

absl::StatusOr<bool> Fencing::Admit(const v1::ShardOffer& offer, uint64_t holder_id,
                                    uint64_t unused_id, Instant now) {
  std::string key = NeedsAttempt(offer) ? offer.run_key() : KeyOf(offer);
  const bool is_newcomer = key.empty();
  if (is_newcomer) {
    FERRY_ASSIGN_OR_RETURN(key, AttemptOf(offer, unused_id, now));
  }
  // A shard that has outlived its publisher, as while the coordinator was down, is of no new
  // launch.
  const bool is_left_over = key != current_.key && offer.has_ended_ago() && has_live_publisher();
  if (HasEnded(key) || is_left_over) return FencedError(offer);
  has_had_offer_ = true;
  if (key != current_.key) {
    Begin(std::move(key), now);
    // Of an attempt that began before this coordinator did, the ranks are not known.
    current_.admits_newcomers = is_newcomer;
  }
  if (NeedsAttempt(offer)) current_.launch = offer.launch();
  const Instant started = now - PeriodOf(offer.process_age());
  current_.last_start = std::max(current_.last_start, started);
  if (offer.has_worker_age()) {
    current_.last_worker_start =
        std::max(current_.last_worker_start, now - PeriodOf(offer.worker_age()));
  }
  current_.last_connection =
      std::max(current_.last_connection, now - PeriodOf(offer.publisher_age()));
  if (std::exchange(current_.rank_count, offer.rank_count()) != offer.rank_count()) {
    current_.ranks.clear();
  }
  RankSlot& slot = current_.ranks[offer.rank()];
  const uint64_t predecessor = slot.publisher_id;
  slot = {offer.publisher_id(), holder_id, /*has_ended=*/false, offer.process_id(), started};
  if (offer.has_ended_ago()) {
    OnPublisherEnded(offer.publisher_id(), offer.publisher_died(),
                     now - PeriodOf(offer.ended_ago()));
  }
  return predecessor != 0 && predecessor != offer.publisher_id();
}

// The processes of one attempt have a rank each, and live side by side: none starts after another
// has exited, or connects after another has died. If a newcomer cannot be of the current attempt,
// the older of the two is fenced.
absl::StatusOr<std::string> Fencing::AttemptOf(const v1::ShardOffer& offer, uint64_t unused_id,
                                               Instant now) const {
  for (const Run* const run : {&current_, &previous_}) {
    const auto slot = run->ranks.find(offer.rank());
    if (run->launch == offer.launch() && slot != run->ranks.end() &&
        slot->second.process_id == offer.process_id()) {
      return run->key;
    }
  }
  const std::string new_key = absl::StrFormat("%s#%016x", KeyOf(offer), unused_id);
  const Instant started = now - PeriodOf(offer.process_age());
  if (current_.launch != offer.launch()) {
    if (previous_.launch == offer.launch() && started < previous_ended_) return FencedError(offer);
    return new_key;
  }

  const auto slot = current_.ranks.find(offer.rank());
  const bool is_taken = slot != current_.ranks.end();
  const bool has_skew = offer.has_worker_age() && current_.last_worker_start != Instant::min();
  const Period skew =
      has_skew ? now - PeriodOf(offer.worker_age()) - current_.last_worker_start : Period();
  const bool was_outlived =
      offer.has_ended_ago() && offer.rank_count() > 1 &&
      now - PeriodOf(offer.ended_ago()) <
          (offer.publisher_died() ? current_.last_connection : current_.last_start);
  if ((is_taken && started < slot->second.started) || was_outlived || skew < -kMostStartSkew) {
    return FencedError(offer);
  }
  const bool is_later = is_taken || skew > kMostStartSkew || started >= current_.first_exit ||
                        now - PeriodOf(offer.publisher_age()) >= current_.first_death;
  return current_.admits_newcomers && !is_later ? current_.key : new_key;
}

bool Fencing::has_live_publisher() const {
  return !announced_.empty() || std::ranges::any_of(current_.ranks, [](const auto& entry) {
    return !entry.second.has_ended;
  });
}

std::vector<std::string> Fencing::Recent() const {
  const auto count = static_cast<int>(std::min(ended_in_order_.size(), kMostEndedInManifest));
  std::vector<std::string> recent(ended_in_order_.end() - count, ended_in_order_.end());
  if (!current_.key.empty()) recent.push_back(current_.key);
  return recent;
}

void Fencing::Restore(const v1::Manifest& newest) {
  const std::string own(RunKeyOf(newest));
  if (own.empty()) return;
  for (const std::string& key : newest.runs()) {
    if (key != own) End(key);
  }
  if (own == current_.key) return RestoreRanks(newest);
  // A run that publishes now, and that the version knows nothing of, began after it.
  if (has_had_offer_ && !HasEnded(current_.key)) return End(own);
  Begin(own, Instant::min());
  ended_.erase(own);
  std::erase(ended_in_order_, own);
  RestoreRanks(newest);
}

void Fencing::RestoreRanks(const v1::Manifest& manifest) {
  if (RunKeyOf(manifest) != current_.key) return;
  for (int rank = 0; rank < manifest.shards_size(); ++rank) {
    const uint64_t process_id = manifest.shards(rank).process_id();
    if (process_id == 0) return;
    current_.launch = manifest.info().run();
    current_.rank_count = manifest.shards_size();
    current_.ranks.try_emplace(rank, RankSlot{.has_ended = true, .process_id = process_id});
  }
}

std::vector<int> Fencing::OnPublisherEnded(uint64_t publisher_id, bool has_died, Instant when) {
  announced_.erase(publisher_id);
  std::vector<int> ranks;
  for (auto& [rank, slot] : current_.ranks) {
    if (slot.publisher_id != publisher_id) continue;
    slot.has_ended = true;
    current_.first_exit = std::min(current_.first_exit, when);
    if (has_died) current_.first_death = std::min(current_.first_death, when);
    ranks.push_back(rank);
  }
  return ranks;
}

void Fencing::OnHolderLost(uint64_t holder_id, Instant now) {
  std::erase_if(announced_, [&](const auto& entry) { return entry.second == holder_id; });
  for (auto& [rank, slot] : current_.ranks) {
    if (slot.holder_id != holder_id) continue;
    slot.has_ended = true;
    current_.first_exit = std::min(current_.first_exit, now);
  }
}

void Fencing::Begin(std::string key, Instant now) {
  if (!current_.key.empty()) End(current_.key);
  if (now != Instant::min()) announced_.clear();  // A new run has fenced them.
  previous_ = std::exchange(current_, {std::move(key)});
  previous_ended_ = now;
}

void Fencing::End(const std::string& key) {
  if (!ended_.insert(key).second) return;
  ended_in_order_.push_back(key);
  if (ended_in_order_.size() <= kMostEnded) return;
  ended_.erase(ended_in_order_.front());
  ended_in_order_.pop_front();
}

}  // namespace ferry::server
