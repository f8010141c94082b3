#include "server/weights/catalog/fencing.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace ferry::server {
namespace {

constexpr size_t kMostEnded = 4096;
constexpr size_t kMostEndedInManifest = 16;
constexpr size_t kMostAttempts = 16;

std::string GivenKeyOf(const v1::ShardOffer& offer) {
  if (!offer.run().empty()) return "run:" + offer.run();
  if (!offer.launch().empty()) return "launch:" + offer.launch();
  return absl::StrCat("client:", offer.publisher_id());
}

std::string WithoutNonce(const std::string& key) {
  return key.starts_with("launch:") ? key.substr(0, key.find('\n')) : key;
}

}  // namespace

absl::Status FencedError(int rank) {
  return MismatchError(
      absl::StrFormat("a newer run has taken over from rank %d's run; stop this process, or "
                      "publish under a run that has not been used",
                      rank),
      {rank});
}

std::string Fencing::KeyOf(const v1::ShardOffer& offer) const {
  if (!NeedsAttempt(offer)) return GivenKeyOf(offer);
  for (const Attempt& attempt : attempts_) {
    if (!attempt.process_ids.contains(offer.process_id())) continue;
    const bool has_grown = attempt.rank_count < offer.rank_count() && !HasEnded(attempt.key);
    return has_grown ? GivenKeyOf(offer) : attempt.key;
  }
  return GivenKeyOf(offer);
}

bool Fencing::MustAgree(const v1::ShardOffer& offer) const {
  return NeedsAttempt(offer) && KeyOf(offer) == GivenKeyOf(offer);
}

absl::StatusOr<bool> Fencing::Admit(const v1::ShardOffer& offer, MemberId holder_id) {
  const bool must_agree = MustAgree(offer);
  std::string key = KeyOf(offer);
  const bool is_current = key == (must_agree ? WithoutNonce(current_.key) : current_.key);
  // An exited publisher's shard, re-offered after a coordinator restart, must not fence a live run.
  const bool is_left_over = !is_current && offer.has_ended_ago() && has_live_publisher();
  if (HasEnded(key) || HasEnded(GivenKeyOf(offer)) || is_left_over) {
    return FencedError(offer.rank());
  }
  has_had_offer_ = true;
  if (!is_current) {
    Begin(std::move(key));
    announced_.clear();
  }
  if (must_agree) {
    if (!offer.has_ended_ago()) Announce(PublisherOf(offer), holder_id);
    current_.has_successor = true;
    EndAttemptIfRestarted();
    return false;
  }
  if (std::exchange(current_.rank_count, offer.rank_count()) != offer.rank_count()) {
    current_.ranks.clear();
  }
  Publisher& publisher = current_.ranks[offer.rank()];
  const ClientId predecessor = publisher.id;
  publisher = {PublisherOf(offer), holder_id};
  if (offer.has_ended_ago()) OnPublisherEnded(PublisherOf(offer), offer.publisher_died());
  return predecessor != ClientId{} && predecessor != PublisherOf(offer);
}

void Fencing::BeginAttempt(const v1::Manifest& first, std::span<const ClientId> publisher_ids) {
  Begin(absl::StrFormat("launch:%s\n%016x", first.info().run(), first.info().id()));
  current_.rank_count = first.shards_size();
  Attempt& attempt = attempts_.emplace_front(current_.key, current_.rank_count);
  for (int rank = 0; const v1::Manifest::Shard& shard : first.shards()) {
    attempt.process_ids.insert(shard.process_id());
    current_.ranks[rank] = {publisher_ids[rank], IdOf(first.holders(shard.holder())),
                            /*has_ended=*/!announced_.contains(publisher_ids[rank])};
    ++rank;
  }
  announced_.clear();
  if (attempts_.size() > kMostAttempts) attempts_.pop_back();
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
  if (own == current_.key) return;
  // A run that publishes now, and that the version knows nothing of, began after it.
  if (has_had_offer_ && !HasEnded(current_.key) && current_.key != WithoutNonce(own)) {
    if (WithoutNonce(own) != WithoutNonce(current_.key)) End(WithoutNonce(own));
    return End(own);
  }
  Begin(own);
  for (const std::string& key : {own, WithoutNonce(own)}) {
    ended_.erase(key);
    std::erase(ended_in_order_, key);
  }
}

void Fencing::RestoreAttempt(const v1::Manifest& manifest) {
  Attempt attempt = {std::string(RunKeyOf(manifest)), manifest.shards_size()};
  if (manifest.shards().empty() || manifest.shards(0).process_id() == 0 ||
      attempt.key == WithoutNonce(attempt.key) ||
      std::ranges::count(attempts_, attempt.key, &Attempt::key) > 0) {
    return;
  }
  for (const auto& shard : manifest.shards()) attempt.process_ids.insert(shard.process_id());
  attempts_.insert(attempt.key == current_.key ? attempts_.begin() : attempts_.end(), attempt);
  if (attempts_.size() > kMostAttempts) attempts_.pop_back();
}

std::vector<int> Fencing::OnPublisherEnded(ClientId publisher_id, bool has_died) {
  announced_.erase(publisher_id);
  std::vector<int> ranks;
  for (auto& [rank, publisher] : current_.ranks) {
    if (publisher.id != publisher_id) continue;
    publisher.has_ended = true;
    publisher.has_died = has_died;
    ranks.push_back(rank);
  }
  EndAttemptIfRestarted();
  return ranks;
}

void Fencing::EndAttemptIfRestarted() {
  const auto has_died = [](const auto& entry) { return entry.second.has_died; };
  if (current_.has_successor && std::ranges::any_of(current_.ranks, has_died)) {
    Begin(WithoutNonce(current_.key));
  }
}

void Fencing::OnHolderLost(MemberId holder_id) {
  std::erase_if(announced_, [&](const auto& entry) { return entry.second == holder_id; });
  for (auto& [rank, publisher] : current_.ranks)
    publisher.has_ended |= publisher.holder_id == holder_id;
}

// A launch's key is fenced only when another name takes over: every new attempt offers under it.
void Fencing::Begin(std::string key) {
  const std::string given = WithoutNonce(current_.key);
  if (!given.empty() && given != WithoutNonce(key)) End(given);
  if (current_.key != given) End(current_.key);
  current_ = {std::move(key)};
}

void Fencing::End(const std::string& key) {
  if (!ended_.insert(key).second) return;
  ended_in_order_.push_back(key);
  if (ended_in_order_.size() <= kMostEnded) return;
  ended_.erase(ended_in_order_.front());
  ended_in_order_.pop_front();
}

}  // namespace ferry::server
