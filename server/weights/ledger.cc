#include "server/weights/ledger.h"

#include <algorithm>

#include "core/secret.h"
#include "core/wire.h"
#include "server/runtime/log.h"

namespace ferry::server {
std::vector<int> Ledger::Pending::MissingRanks() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < rank_count; ++rank) {
    if (!shards.contains(rank)) ranks.push_back(rank);
  }
  return ranks;
}

std::optional<v1::Manifest> Ledger::Offer(Arrival arrival, Clock::time_point deadline) {
  const v1::ShardOffer offer = arrival.offer;
  last_serial_ = std::max(last_serial_, offer.last_serial());
  if (IsPending(offer) || history_.ConfirmIfCommitted(offer)) return std::nullopt;
  if (const auto out = out_of_step_.find({offer.publisher_id(), offer.rank(), offer.version()});
      out != out_of_step_.end()) {
    Fail(offer, out->second);
    return std::nullopt;
  }
  const absl::StatusOr<Runs::IsStale> is_stale = runs_.Admit(arrival);
  if (!is_stale.ok()) {
    Fail(offer, is_stale.status(), /*is_fenced=*/true);
    return std::nullopt;
  }
  FailWhere([&](const Pending& pending, const Arrival& other) {
    if (pending.is_complete() || !(*is_stale)(other)) return absl::OkStatus();
    return MismatchError(
        absl::StrFormat("rank %d has restarted since rank %d published; if they are of one run, "
                        "give them its name",
                        offer.rank(), other.offer.rank()),
        {other.offer.rank()});
  });

  auto pending = std::ranges::find_if(pending_, [&](const Pending& other) {
    return other.version == offer.version() && !other.is_complete();
  });
  if (pending == pending_.end()) {
    pending = pending_.insert(pending, {RandomId(), offer.version(), offer.rank_count(), deadline});
  } else if (const absl::Status status = CheckFits(offer, *pending); !status.ok()) {
    Fail(offer, status);
    return std::nullopt;
  }
  pending->deadline = std::min(pending->deadline, deadline);
  pending->shards[offer.rank()] = std::move(arrival);
  return pending->is_complete() ? std::optional(ManifestOf(*pending)) : std::nullopt;
}

// If not, the version fails too: there is no telling which shard is the right one.
absl::Status Ledger::CheckFits(const v1::ShardOffer& offer, const Pending& pending) {
  absl::Status error;
  if (offer.rank_count() != pending.rank_count) {
    error = MismatchError(
        absl::StrFormat("rank %d gives the size %d, and rank %d gives %d; give all the same",
                        offer.rank(), offer.rank_count(), pending.shards.begin()->first,
                        pending.rank_count),
        {offer.rank()});
  } else if (pending.shards.contains(offer.rank())) {
    error = MismatchError(
        absl::StrFormat("rank %d has published it twice before %s did; give each publish a number "
                        "of its own, and each process its own rank",
                        offer.rank(), FormatRanks(pending.MissingRanks())),
        {offer.rank()});
    out_of_step_[{offer.publisher_id(), offer.rank(), offer.version()}] = error;
  }
  FailWhere([&, id = pending.id](const Pending& other, const Arrival&) {
    return other.id == id ? error : absl::OkStatus();
  });
  return error;
}

bool Ledger::IsPending(const v1::ShardOffer& offer) const {
  return std::ranges::any_of(pending_, [&](const Pending& pending) {
    const auto shard = pending.shards.find(offer.rank());
    return shard != pending.shards.end() && shard->second.offer.shard_id() == offer.shard_id();
  });
}

v1::Manifest Ledger::ManifestOf(const Pending& pending) const {
  const v1::ShardOffer& first = pending.shards.begin()->second.offer;
  v1::Manifest manifest;
  manifest.set_keep(first.keep());
  manifest.set_coordinator_id(coordinator_id_);
  for (const std::string& run : runs_.Recent()) manifest.add_runs(run);
  v1::VersionInfo& info = *manifest.mutable_info();
  info.set_model(name_.model);
  info.set_version(pending.version);
  info.set_id(pending.id);
  info.set_run(first.run().empty() ? first.launch() : first.run());
  info.set_rank_count(pending.rank_count);
  std::map<uint64_t, int> holders;
  for (const auto& [rank, arrival] : pending.shards) {
    const v1::ShardOffer& offer = arrival.offer;
    if (info.metadata().empty()) info.set_metadata(offer.metadata());
    if (offer.has_state_dir()) manifest.set_wants_saving(true);
    const auto [holder, is_new] = holders.try_emplace(offer.holder().id(), holders.size());
    if (is_new) *manifest.add_holders() = offer.holder();
    v1::Manifest::Shard& shard = *manifest.add_shards();
    shard.set_id(offer.shard_id());
    shard.set_layout_id(offer.layout_id());
    shard.set_holder(holder->second);
  }
  return manifest;
}

void Ledger::Conclude(v1::Manifest manifest, const absl::StatusOr<const VersionLayout*>& layout) {
  v1::VersionInfo& info = *manifest.mutable_info();
  const auto pending = std::ranges::find(pending_, info.id(), &Pending::id);
  if (pending == pending_.end()) return;
  if (!layout.ok()) {
    return FailWhere([&](const Pending& other, const Arrival&) {
      return other.id == info.id() ? layout.status() : absl::OkStatus();
    });
  }
  std::set<uint64_t> overtaken;
  for (auto earlier = pending_.begin(); earlier != pending; ++earlier) {
    if (!earlier->is_complete()) overtaken.insert(earlier->id);
  }
  pending_.erase(pending);
  FailWhere([&](const Pending& other, const Arrival&) {
    if (!overtaken.contains(other.id)) return absl::OkStatus();
    const std::vector<int> missing = other.MissingRanks();
    return PeerLostError(absl::StrFormat("%s went on to version %d without publishing it",
                                         FormatRanks(missing), info.version()),
                         missing);
  });

  info.set_serial(++last_serial_);
  info.set_tensor_count(std::ssize((*layout)->layout.tensors));
  info.set_size_bytes((*layout)->size_bytes);
  runs_.OnCommit(info.version());
  last_failure_.clear();
  out_of_step_.clear();
  history_.Add(manifest);
}

Ledger::Clock::time_point Ledger::Expire(Clock::time_point now) {
  FailWhere([&](const Pending& pending, const Arrival&) {
    if (pending.is_complete() || pending.deadline > now) return absl::OkStatus();
    const std::vector<int> missing = pending.MissingRanks();
    return TimeoutError(FormatRanks(missing) + " did not publish it in time; check their logs",
                        missing);
  });
  Clock::time_point next = history_.Retry(now);
  for (const Pending& pending : pending_) {
    if (!pending.is_complete()) next = std::min(next, pending.deadline);
  }
  return next;
}

void Ledger::Withdraw(uint64_t shard_id) {
  FailWhere([&](const Pending& pending, const Arrival& arrival) {
    if (arrival.offer.shard_id() != shard_id || pending.is_complete()) return absl::OkStatus();
    return absl::AbortedError("its room was needed for a later publish");
  });
}

void Ledger::OnPublisherEnded(const v1::CatalogRequest::PublisherEnded& ended,
                              Clock::time_point now) {
  const std::vector<int> ranks = runs_.OnPublisherEnded(ended.publisher_id());
  if (ended.cause_of_death().empty()) return;
  for (Pending& pending : pending_) {
    for (auto& [rank, arrival] : pending.shards) {
      if (arrival.offer.publisher_id() == ended.publisher_id()) arrival.died = now;
    }
  }
  FailWhere([&](const Pending& pending, const Arrival&) {
    for (const int rank : ranks) {
      if (rank >= pending.rank_count || pending.shards.contains(rank)) continue;
      return PeerLostError(absl::StrFormat("rank %d ended before it published: %s", rank,
                                           Printable(ended.cause_of_death(), 256)),
                           {rank});
    }
    return absl::OkStatus();
  });
}

void Ledger::OnHolderLost(const v1::Member& holder, const std::string& cause) {
  const std::string loss = absl::StrFormat("node %s was lost: %s", Quote(holder.name()), cause);
  history_.OnHolderLost(holder, loss);
  std::map<uint64_t, std::vector<int>> lost_ranks;  // By pending version.
  for (const Pending& pending : pending_) {
    for (const auto& [rank, arrival] : pending.shards) {
      if (arrival.offer.holder().id() == holder.id()) lost_ranks[pending.id].push_back(rank);
    }
  }
  FailWhere([&](const Pending& pending, const Arrival&) {
    const auto lost = lost_ranks.find(pending.id);
    return lost == lost_ranks.end() ? absl::OkStatus() : PeerLostError(loss, lost->second);
  });
}

void Ledger::Restore(const v1::Manifest& manifest, int holder, bool on_disk) {
  last_serial_ = std::max(last_serial_, manifest.info().serial());
  const v1::VersionInfo* const newest = history_.newest();
  const bool is_newest = newest == nullptr || newest->serial() < manifest.info().serial();
  history_.Restore(manifest, holder, on_disk);
  if (is_newest && history_.newest() != nullptr &&
      history_.newest()->id() == manifest.info().id()) {
    runs_.Restore(manifest);
  }
  for (Pending& pending : pending_) {
    std::erase_if(pending.shards, [&](const auto& entry) {
      return history_.ConfirmIfCommitted(entry.second.offer);
    });
  }
  pending_.remove_if([](const Pending& pending) { return pending.shards.empty(); });
}

std::vector<v1::VersionInfo> Ledger::Drop(std::optional<int64_t> version) {
  const auto is_meant = [&](int64_t label) { return version.value_or(label) == label; };
  FailWhere([&](const Pending& pending, const Arrival&) {
    return is_meant(pending.version) ? absl::AbortedError("it was dropped") : absl::OkStatus();
  });
  if (!version) runs_ = {};
  if (!version) out_of_step_.clear();
  return history_.Drop(version);
}

Ledger::Finding Ledger::Find(const v1::CatalogRequest::Find& request) const {
  const v1::VersionSelector& selector = request.selector();
  Finding finding = {history_.Find(request)};

  std::string message = name_.ToString() + " has no version";
  if (selector.has_version()) absl::StrAppend(&message, " ", selector.version());
  if (selector.newer_than() > 0) absl::StrAppend(&message, " after serial ", selector.newer_than());
  if (selector.id() != 0) absl::StrAppend(&message, " with that id any more");
  if (const v1::VersionInfo* const newest = history_.newest()) {
    absl::StrAppend(&message, "; its newest is ", newest->version(), ", with serial ",
                    newest->serial());
  }
  if (!last_failure_.empty()) absl::StrAppend(&message, "; ", last_failure_);
  bool is_awaited = selector.has_newer_than();
  std::vector<int> missing;
  for (const Pending& pending : pending_) {
    if (selector.id() != 0 || (selector.has_version() && selector.version() != pending.version)) {
      continue;
    }
    finding.is_imminent |= pending.is_complete();
    is_awaited |= selector.has_version();
    if (!missing.empty() || pending.is_complete()) continue;
    missing = pending.MissingRanks();
    absl::StrAppend(&message, "; version ", pending.version, " waits for ", FormatRanks(missing));
  }
  finding.otherwise = is_awaited
                          ? TimeoutError(message + "; wait again, or check the trainer", missing)
                          : absl::NotFoundError(message + "; to wait for one, give newer_than");
  return finding;
}

void Ledger::FailWhere(absl::FunctionRef<absl::Status(const Pending&, const Arrival&)> judge) {
  for (Pending& pending : pending_) {
    std::vector<int> failed;
    for (const auto& [rank, arrival] : pending.shards) {
      const absl::Status error = judge(pending, arrival);
      if (error.ok()) continue;
      Fail(arrival.offer, error);
      failed.push_back(rank);
    }
    for (const int rank : failed) pending.shards.erase(rank);
  }
  pending_.remove_if([](const Pending& pending) { return pending.shards.empty(); });
}

void Ledger::Fail(const v1::ShardOffer& offer, const absl::Status& error, bool is_fenced) {
  const absl::Status named = Annotate(error, name_.ToString(offer.version()) + " did not commit");
  if (last_failure_ != named.message()) LogWarning("%s", named.message());
  last_failure_ = std::string(named.message());
  v1::Verdict verdict;
  name_.WriteTo(verdict).add_failed_shard_ids(offer.shard_id());
  verdict.set_fenced(is_fenced);
  *verdict.mutable_error() = ToProto(named);
  tell_(offer.holder(), verdict);
}

}  // namespace ferry::server
