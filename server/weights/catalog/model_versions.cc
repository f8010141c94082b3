#include "server/weights/catalog/model_versions.h"

#include <algorithm>
#include <functional>

#include "kernels/checksum/checksum.h"
#include "server/runtime/log.h"

namespace ferry::server {
namespace {

// How far apart one attempt's torchrun workers may start. Agents start them right after a barrier,
// and restart 15 s after an agent's last heartbeat, at most 5 s before its workers started.
constexpr std::chrono::seconds kMostStartSkew(10);

Coming ComingOf(const ModelVersions::Arrival& arrival) {
  return {arrival.time - PeriodOf(arrival.offer.process_age()),
          arrival.time - PeriodOf(arrival.offer.publisher_age())};
}

// Whether `arrival`'s publisher ended before `other`'s appeared, as if the job had restarted.
bool HadLeft(const ModelVersions::Arrival& arrival, const ModelVersions::Arrival& other) {
  const uint64_t process_id = arrival.offer.process_id();
  if (process_id == 0 ? !arrival.offer.publisher_died() : process_id == other.offer.process_id())
    return false;
  return ComingOf(other).IsAfter(arrival.ended, arrival.offer.publisher_died());
}

Instant WorkerStartOf(const ModelVersions::Arrival& arrival) {
  return arrival.time - PeriodOf(arrival.offer.worker_age());
}

}  // namespace

std::vector<int> ModelVersions::Pending::MissingRanks() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < rank_count; ++rank) {
    if (!shards.contains(rank)) ranks.push_back(rank);
  }
  return ranks;
}

bool ModelVersions::Pending::HasSeveralProcesses() const {
  return std::ranges::any_of(shards, [&](const auto& entry) {
    return entry.second.offer.process_id() != shards.begin()->second.offer.process_id();
  });
}

Coming ModelVersions::Pending::LastComing() const {
  Coming last;
  for (const auto& [rank, arrival] : shards) {
    last.started = std::max(last.started, ComingOf(arrival).started);
    last.connected = std::max(last.connected, ComingOf(arrival).connected);
  }
  return last;
}

uint64_t ModelVersions::Pending::ProcessSet() const {
  std::vector<uint64_t> ids;
  for (const auto& [rank, arrival] : shards) ids.push_back(arrival.offer.process_id());
  return ChecksumOfValues<uint64_t>(ids);
}

void ModelVersions::Pending::Add(Arrival arrival) {
  may_have_ended_publisher |= arrival.ended != kNever || arrival.offer.publisher_died();
  if (arrival.offer.has_worker_age())
    first_worker_start = std::min(first_worker_start, WorkerStartOf(arrival));
  const int rank = arrival.offer.rank();
  shards[rank] = std::move(arrival);
}

void ModelVersions::Offer(Arrival arrival, Instant now) {
  const v1::ShardOffer offer = arrival.offer;
  if (offer.has_ended_ago())
    arrival.ended = std::min(arrival.ended, arrival.time - PeriodOf(offer.ended_ago()));
  if (committed_.ConfirmIfCommitted(offer, arrival.holder, now)) return void(++revision_);
  if (arrival.was_dropped) return Fail(arrival, absl::AbortedError("it was dropped"));
  if (const auto out = out_of_step_.find({PublisherOf(offer), offer.rank(), offer.version()});
      out != out_of_step_.end()) {
    return Fail(arrival, out->second);
  }
  const bool must_agree = fencing_.MustAgree(offer);
  if (const absl::Status status = must_agree ? CheckMayAgree(arrival) : absl::OkStatus();
      !status.ok()) {
    return Fail(arrival, status);
  }
  const bool is_new = must_agree || (offer.run().empty() && !fencing_.HasRank(offer.rank()));
  const absl::StatusOr<std::string> run_key = AdmitRun(arrival);
  if (!run_key.ok()) return Fail(arrival, run_key.status(), /*is_fenced=*/!offer.guest());

  if (const absl::Status status = is_new ? FailEarlier(arrival, *run_key) : absl::OkStatus();
      !status.ok()) {
    return Fail(arrival, status);
  }

  const Instant deadline = arrival.time + PeriodOf(offer.timeout());
  auto pending = std::ranges::find_if(pending_, [&](const Pending& other) {
    return other.run_key == *run_key && other.version == offer.version() && !other.is_complete();
  });
  if (pending == pending_.end()) {
    ++revision_;
    pending = pending_.insert(
        pending, {*run_key, offer.version(), offer.rank_count(), deadline, must_agree});
  } else if (const absl::Status status = CheckFits(offer, *pending); !status.ok()) {
    return Fail(arrival, status);
  }
  pending->deadline = std::min(pending->deadline, deadline);
  pending->Add(std::move(arrival));
  if (std::ssize(pending->shards) < pending->rank_count) return;

  // Derive the id from the shards: if holders miss a commit and offer the same shards again, the
  // version gets the same id, so a drop of the first commit covers the second.
  std::vector<uint64_t> shard_ids;
  for (const auto& [rank, shard] : pending->shards) shard_ids.push_back(shard.offer.shard_id());
  pending->manifest = ManifestOf(*pending, VersionId{ChecksumOfValues<uint64_t>(shard_ids)}, now);
  unchecked_.push_back(*pending->manifest);
  ++revision_;
}

// Fences torchrun workers that started long before the newest. An agent is cut off, torchrun
// restarts the job without it, and its old worker could answer the roll call for its successor.
absl::Status ModelVersions::CheckMayAgree(const Arrival& arrival) {
  const v1::ShardOffer& offer = arrival.offer;
  if (!offer.has_worker_age()) return absl::OkStatus();
  if (last_worker_.first != offer.launch() || last_worker_.second < WorkerStartOf(arrival)) {
    last_worker_ = {offer.launch(), WorkerStartOf(arrival)};
  }
  const auto check = [&](const Arrival& one) {
    const bool is_left_behind = one.offer.launch() == offer.launch() &&
                                one.offer.has_worker_age() &&
                                WorkerStartOf(one) + kMostStartSkew < last_worker_.second;
    return is_left_behind ? FencedError(one.offer.rank()) : absl::OkStatus();
  };
  FailWhere(
      [&](const Pending& pending) {
        return pending.must_agree && !pending.is_complete() &&
               pending.first_worker_start < last_worker_.second - kMostStartSkew;
      },
      [&](const Pending&, const Arrival& other) { return check(other); });
  return check(arrival);
}

// For a publisher that is new to its launch, which may have been restarted. If two publishers were
// never alive at the same time, fails the shard of the earlier one.
absl::Status ModelVersions::FailEarlier(const Arrival& arrival, const std::string& run_key) {
  bool is_earlier = false;
  const auto is_suspect = [&](const Pending& pending) {
    return !pending.is_complete() && pending.run_key == run_key &&
           (pending.may_have_ended_publisher || arrival.ended != kNever);
  };
  FailWhere(is_suspect, [&](const Pending&, const Arrival& other) {
    is_earlier |= HadLeft(arrival, other);
    return HadLeft(other, arrival) ? LeftBeforeAgreeingError(other.offer.rank()) : absl::OkStatus();
  });
  return is_earlier ? LeftBeforeAgreeingError(arrival.offer.rank()) : absl::OkStatus();
}

// Begins the attempt of `pending`'s processes, unless an earlier version of theirs began it while
// `pending` was being checked.
absl::Status ModelVersions::Agree(Pending& pending) {
  std::set<std::string> keys;
  std::vector<ClientId> publisher_ids;
  const uint64_t process_set = pending.ProcessSet();
  bool is_bound_to_others = false;
  for (const auto& [rank, arrival] : pending.shards) {
    const uint64_t bound_to = arrival.offer.bound_to_process_set();
    is_bound_to_others |= bound_to != 0 && bound_to != process_set;
    keys.insert(fencing_.KeyOf(arrival.offer));
    publisher_ids.push_back(PublisherOf(arrival.offer));
  }
  if (keys.size() > 1 || is_bound_to_others || fencing_.HasEnded(pending.run_key) ||
      fencing_.HasEnded(*keys.begin())) {
    return MismatchError("a newer run has taken over from some of its ranks; stop this process",
                         {});
  }
  v1::Manifest& manifest = pending.manifest.value();
  if (*keys.begin() == pending.run_key) fencing_.BeginAttempt(manifest, publisher_ids);
  manifest.clear_roll_call();
  manifest.clear_runs();
  for (const std::string& run : fencing_.Recent()) manifest.add_runs(run);
  return absl::OkStatus();
}

// Moves shards that were offered before their processes had agreed into those processes' attempt.
void ModelVersions::RegroupAgreed(Instant now) {
  std::vector<Arrival> agreed;
  for (Pending& pending : pending_) {
    if (!pending.must_agree || pending.is_complete()) continue;
    std::erase_if(pending.shards, [&](const auto& entry) {
      const bool has_agreed = !fencing_.MustAgree(entry.second.offer);
      if (has_agreed) agreed.push_back(entry.second);
      return has_agreed;
    });
  }
  FailFenced();
  for (Arrival& arrival : agreed) Offer(std::move(arrival), now);
}

absl::StatusOr<std::string> ModelVersions::AdmitRun(const Arrival& arrival) {
  const v1::ShardOffer& offer = arrival.offer;
  if (offer.guest()) {
    if (!fencing_.has_live_publisher()) return "guest:" + offer.run();
    return MismatchError(
        "a trainer that publishes this model is connected; stop it, use another name, or give "
        "--take_over to fence it",
        {});
  }
  FERRY_ASSIGN_OR_RETURN(const bool replaces_a_rank, fencing_.Admit(offer, IdOf(arrival.holder)));
  is_dropped_ = false;
  std::string key = fencing_.KeyOf(offer);
  committed_.OnRunAdvanced(key, offer.version());
  FailFenced();
  if (replaces_a_rank) FailStale(offer);
  return key;
}

void ModelVersions::FailFenced() {
  const auto is_fenced = [&](const Pending& pending) {
    return !pending.is_complete() && fencing_.HasEnded(pending.run_key);
  };
  FailWhere(is_fenced, [&](const Pending&, const Arrival& arrival) {
    return MismatchError(
        "a newer run has taken over; stop this process, or if the ranks are of "
        "one job, give them the same run",
        {arrival.offer.rank()});
  });
}

// A new process has replaced a rank within a run. Fails its predecessor's pending shards, and those
// of other dead processes, in case the whole job was restarted under the same name.
void ModelVersions::FailStale(const v1::ShardOffer& newcomer) {
  const auto is_suspect = [&](const Pending& pending) {
    return !pending.is_complete() && pending.run_key == fencing_.current() &&
           (pending.may_have_ended_publisher || pending.shards.contains(newcomer.rank()));
  };
  FailWhere(is_suspect, [&](const Pending&, const Arrival& other) {
    const bool is_replaced =
        PublisherOf(other.offer) != PublisherOf(newcomer) &&
        (other.offer.rank() == newcomer.rank() || other.offer.publisher_died());
    if (!is_replaced) return absl::OkStatus();
    return MismatchError(absl::StrFormat("rank %d has restarted since rank %d published",
                                         newcomer.rank(), other.offer.rank()),
                         {other.offer.rank()});
  });
}

// On a mismatch the whole pending version fails, since there is no telling which shard is right.
absl::Status ModelVersions::CheckFits(const v1::ShardOffer& offer, const Pending& pending) {
  absl::Status error;
  if (offer.rank_count() != pending.rank_count) {
    error = MismatchError(
        absl::StrFormat(
            "rank %d gives the size %d, and rank %d gives %d; give all ranks the same size",
            offer.rank(), offer.rank_count(), pending.shards.begin()->first, pending.rank_count),
        {offer.rank()});
  } else if (pending.shards.contains(offer.rank())) {
    error = MismatchError(
        absl::StrFormat("rank %d has published it twice before %s did; give each publish a number "
                        "of its own, and each process its own rank",
                        offer.rank(), FormatRanks(pending.MissingRanks())),
        {offer.rank()});
    out_of_step_[{PublisherOf(offer), offer.rank(), offer.version()}] = error;
  }
  FailVersions([&](const Pending& other) { return &other == &pending ? error : absl::OkStatus(); });
  return error;
}

v1::Manifest ModelVersions::ManifestOf(const Pending& pending, VersionId id, Instant now) const {
  const v1::ShardOffer& first = pending.shards.begin()->second.offer;
  v1::Manifest manifest;
  const CommittedVersion* const newest = committed_.newest();
  manifest.set_keep(first.keep() > 0 || newest == nullptr ? first.keep()
                                                          : newest->manifest().keep());
  manifest.set_coordinator_id(Raw(coordinator_id_));
  for (const std::string& run : fencing_.Recent()) manifest.add_runs(run);
  if (pending.must_agree && pending.HasSeveralProcesses()) {
    *manifest.mutable_roll_call() = pending.LastComing().ToRollCall(now);
    manifest.mutable_roll_call()->set_process_set(pending.ProcessSet());
  }
  v1::VersionInfo& info = *manifest.mutable_info();
  info.set_model(name_.model);
  info.set_version(pending.version);
  info.set_id(Raw(id));
  info.set_run(first.run().empty() ? first.launch() : first.run());
  info.set_rank_count(pending.rank_count);
  std::map<MemberId, int> holders;
  for (const auto& [rank, arrival] : pending.shards) {
    if (info.metadata().empty()) info.set_metadata(arrival.offer.metadata());
    if (arrival.has_state_dir) manifest.set_wants_saving(true);
    const auto [holder, is_new] = holders.try_emplace(IdOf(arrival.holder), holders.size());
    if (is_new) *manifest.add_holders() = arrival.holder;
    v1::Manifest::Shard& shard = *manifest.add_shards();
    shard.set_id(arrival.offer.shard_id());
    shard.set_layout_id(arrival.offer.layout_id());
    shard.set_holder(holder->second);
    if (NeedsAttempt(arrival.offer)) shard.set_process_id(arrival.offer.process_id());
  }
  return manifest;
}

void ModelVersions::Conclude(VersionId version_id, const absl::StatusOr<Contents>& contents,
                             uint64_t serial, Instant now) {
  const auto pending = std::ranges::find_if(pending_, [&](const Pending& one) {
    return one.is_complete() && IdOf(*one.manifest) == version_id;
  });
  if (pending == pending_.end()) return;
  const absl::Status status =
      contents.ok() && pending->must_agree ? Agree(*pending) : contents.status();
  if (!status.ok()) {
    return FailVersions(
        [&](const Pending& other) { return &other == &*pending ? status : absl::OkStatus(); });
  }
  v1::Manifest manifest = *std::move(pending->manifest);
  std::set<const Pending*> overtaken;
  for (auto earlier = pending_.begin(); earlier != pending; ++earlier) {
    if (!earlier->is_complete() && earlier->run_key == pending->run_key)
      overtaken.insert(&*earlier);
  }
  pending_.erase(pending);
  v1::VersionInfo& info = *manifest.mutable_info();
  FailVersions([&](const Pending& other) {
    if (!overtaken.contains(&other)) return absl::OkStatus();
    const std::vector<int> missing = other.MissingRanks();
    return PeerLostError(absl::StrFormat("%s went on to version %d without publishing it",
                                         FormatRanks(missing), info.version()),
                         missing);
  });

  info.set_serial(serial);
  info.set_tensor_count(contents->tensor_count);
  info.set_size_bytes(contents->size_bytes);
  ++revision_;
  last_failure_.clear();
  out_of_step_.clear();
  committed_.Commit(std::move(manifest), contents->layout, now);
  RegroupAgreed(now);
}

Instant ModelVersions::Tick(Instant now) {
  FailVersions([&](const Pending& pending) {
    if (pending.is_complete() || pending.deadline > now) return absl::OkStatus();
    const std::vector<int> missing = pending.MissingRanks();
    return TimeoutError(FormatRanks(missing) + " did not publish it in time; check their logs",
                        missing);
  });
  Instant next = committed_.Tick(now);
  for (const Pending& pending : pending_) {
    if (!pending.is_complete()) next = std::min(next, pending.deadline);
  }
  return next;
}

void ModelVersions::Withdraw(ShardId shard_id) {
  FailWhere(
      std::not_fn(&Pending::is_complete), [&](const Pending& pending, const Arrival& arrival) {
        if (IdOf(arrival.offer) != shard_id) return absl::OkStatus();
        const std::vector<int> missing = pending.MissingRanks();
        return PeerLostError(
            absl::StrFormat(
                "it was superseded by later publishes before %s published it; check their logs",
                FormatRanks(missing)),
            missing);
      });
}

void ModelVersions::OnPublisherEnded(const v1::CatalogRequest::PublisherEnded& ended, Instant now) {
  const bool has_died = !ended.cause_of_death().empty();
  const std::string run_key = fencing_.current();
  const std::vector<int> ranks =
      fencing_.OnPublisherEnded(ClientId{ended.publisher_id()}, has_died);
  for (Pending& pending : pending_) {
    for (auto& [rank, arrival] : pending.shards) {
      if (PublisherOf(arrival.offer) != ClientId{ended.publisher_id()}) continue;
      arrival.ended = now - PeriodOf(ended.ago());
      pending.may_have_ended_publisher = true;
      arrival.offer.mutable_ended_ago();
      arrival.offer.set_publisher_died(has_died);
    }
  }
  FailVersions([&](const Pending& pending) {
    if (!has_died || pending.run_key != run_key) return absl::OkStatus();
    for (const int rank : ranks) {
      if (rank >= pending.rank_count || pending.shards.contains(rank)) continue;
      return PeerLostError(absl::StrFormat("rank %d ended before it published: %s", rank,
                                           Printable(ended.cause_of_death(), 256)),
                           {rank});
    }
    return absl::OkStatus();
  });
  FailFenced();
  ForgetRunsIfDropped();
}

void ModelVersions::OnMemberLost(const CommittedVersions::Loss& loss, Instant now) {
  ++revision_;
  committed_.OnMemberLost(loss, now);
  fencing_.OnHolderLost(loss.member_id);
  ForgetRunsIfDropped();
  std::map<const Pending*, std::vector<int>> lost_ranks;
  for (const Pending& pending : pending_) {
    for (const auto& [rank, arrival] : pending.shards) {
      if (IdOf(arrival.holder) == loss.member_id) lost_ranks[&pending].push_back(rank);
    }
  }
  FailVersions([&](const Pending& pending) {
    const auto lost = lost_ranks.find(&pending);
    return lost == lost_ranks.end() ? absl::OkStatus() : PeerLostError(loss.reason, lost->second);
  });
}

absl::Status ModelVersions::OnReport(const v1::CatalogRequest::Report& report,
                                     const v1::Member& holder, Instant now) {
  const bool was_known = committed_.Has(IdOf(report));
  if (!was_known || report.is_gone() ||
      !committed_.Get(IdOf(report))->holdings().contains(IdOf(holder))) {
    ++revision_;
  }
  FERRY_RETURN_IF_ERROR(committed_.OnReport(report, holder, now));
  if (was_known || !committed_.Has(IdOf(report))) {
    fencing_.RestoreAttempt(report.manifest());
    RegroupAgreed(now);
    return absl::OkStatus();
  }
  // Another holder may have missed the commit, and have offered its shard again.
  for (Pending& pending : pending_) {
    std::erase_if(pending.shards, [&](const auto& entry) {
      return committed_.ConfirmIfCommitted(entry.second.offer, entry.second.holder, now);
    });
    if (std::ssize(pending.shards) < pending.rank_count) pending.manifest.reset();
  }
  pending_.remove_if([](const Pending& pending) { return pending.shards.empty(); });
  const CommittedVersion* const newest = committed_.newest();
  if (newest != nullptr && IdOf(newest->info()) == IdOf(report)) {
    v1::Manifest latest;
    *latest.mutable_runs() = newest->runs();
    fencing_.Restore(latest);
  }
  fencing_.RestoreAttempt(report.manifest());
  RegroupAgreed(now);
  return absl::OkStatus();
}

void ModelVersions::OnCached(VersionId version_id, const v1::Member& member) {
  if (committed_.Has(version_id) && !committed_.Get(version_id)->IsWhole()) ++revision_;
  committed_.OnCached(version_id, member);
}

std::vector<CommittedVersion> ModelVersions::Drop(std::optional<int64_t> label, Instant now) {
  ++revision_;
  const auto is_meant = [&](int64_t other) { return label.value_or(other) == other; };
  FailVersions([&](const Pending& pending) {
    return is_meant(pending.version) ? absl::AbortedError("it was dropped") : absl::OkStatus();
  });
  if (!label) {
    is_dropped_ = true;
    ForgetRunsIfDropped();
    out_of_step_.clear();
  }
  return committed_.Remove(
      [&](const v1::Manifest& manifest) { return is_meant(manifest.info().version()); }, now);
}

std::vector<CommittedVersion> ModelVersions::Drop(VersionId version_id, Instant now) {
  ++revision_;
  return committed_.Remove([&](const v1::Manifest& one) { return IdOf(one) == version_id; }, now);
}

// Keeps the runs while a publisher is live, or a fenced run could take over from that publisher.
void ModelVersions::ForgetRunsIfDropped() {
  if (is_dropped_ && !fencing_.has_live_publisher()) fencing_ = {};
}

void ModelVersions::Apply(const v1::Drop& drop, Instant now) {
  ++revision_;
  committed_.Remove(
      [&](const v1::Manifest& manifest) {
        return std::ranges::count(drop.version_ids(), manifest.info().id()) > 0 ||
               (CoordinatorOf(manifest) != coordinator_id_ &&
                Covers(drop, name_, manifest.info().version(), manifest.info().serial()));
      },
      now);
}

void ModelVersions::FailWhere(
    absl::FunctionRef<bool(const Pending&)> is_suspect,
    absl::FunctionRef<absl::Status(const Pending&, const Arrival&)> judge) {
  for (Pending& pending : pending_) {
    if (!is_suspect(pending)) continue;
    std::vector<int> failed;
    for (const auto& [rank, arrival] : pending.shards) {
      const absl::Status error = judge(pending, arrival);
      if (error.ok()) continue;
      Fail(arrival, error);
      failed.push_back(rank);
    }
    for (const int rank : failed) pending.shards.erase(rank);
  }
  pending_.remove_if([](const Pending& pending) { return pending.shards.empty(); });
}

void ModelVersions::FailVersions(absl::FunctionRef<absl::Status(const Pending&)> judge) {
  absl::Status error;
  FailWhere(
      [&](const Pending& pending) {
        return !pending.shards.empty() && !(error = judge(pending)).ok();
      },
      [&](const Pending&, const Arrival&) { return error; });
}

void ModelVersions::Fail(const Arrival& arrival, const absl::Status& error, bool is_fenced) {
  ++revision_;
  const absl::Status named = DidNotCommitError(name_, arrival.offer.version(), error);
  if (last_failure_ != named.message()) LogWarning("%s", named.message());
  last_failure_ = std::string(named.message());
  v1::CatalogUpdate update;
  name_.WriteTo(update).add_failed_shard_ids(arrival.offer.shard_id());
  update.set_fenced(is_fenced);
  *update.mutable_error() = ToProto(named);
  tell_(IdOf(arrival.holder), std::move(update));
}

}  // namespace ferry::server
