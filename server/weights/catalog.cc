#include "server/weights/catalog.h"

#include "absl/time/clock.h"
#include "core/limits.h"
#include "core/wire.h"
#include "server/runtime/join.h"

namespace ferry::server {
namespace {

using Request = v1::CatalogRequest;

absl::Status StoppedError() { return absl::UnavailableError("the coordinator has shut down"); }

absl::StatusOr<std::chrono::nanoseconds> TimeOf(const google::protobuf::Duration& proto) {
  FERRY_ASSIGN_OR_RETURN(const absl::Duration time, FromProto(proto));
  return absl::ToChronoNanoseconds(time);
}

}  // namespace

void Catalog::Serve(const Request& request, WeightsReply reply) {
  const ModelName name = ModelName::Of(request);
  Deferred after;
  const std::lock_guard lock(mutex_);
  if (stopping_.stop_requested()) return after.Reply(std::move(reply), StoppedError());
  if (request.has_restore() &&
      request.restore().manifest().coordinator_id() != peers_.cluster().self().id()) {
    peers_.cluster().NoteRestart();
  }
  // It may be of a run that has been fenced.
  if (request.has_offer() && Clock::now() < peers_.cluster().settled_at()) {
    return after.Reply(std::move(reply),
                       absl::UnavailableError("the coordinator has just restarted"));
  }
  if (request.has_list()) return after.Reply(std::move(reply), List(name));
  if (request.has_drop()) {
    Drop(name, request.drop(), std::move(reply), after);
  } else if (const absl::Status status =
                 request.has_find() ? Hold(name, request.find(), reply) : Record(name, request);
             !status.ok()) {
    after.Reply(std::move(reply), status);
  } else if (!request.has_find()) {
    after.Reply(std::move(reply), v1::WeightsResponse());
  }
  Review(name, after);
}

absl::Status Catalog::Record(const ModelName& name, const Request& request) {
  Ledger& ledger = ModelOf(name).ledger;
  if (request.has_offer()) return Offer(name, request.offer());
  if (request.has_restore()) return Restore(name, request.restore());
  if (request.has_withdraw()) {
    ledger.Withdraw(request.withdraw().shard_id());
  } else if (request.has_publisher_ended()) {
    ledger.OnPublisherEnded(request.publisher_ended(), Clock::now());
  } else {
    ledger.OnDiskReport(request.disk_report());
  }
  return absl::OkStatus();
}

absl::Status Catalog::Restore(const ModelName& name, const Request::Restore& request) {
  const auto& holders = request.manifest().holders();
  const auto holder = std::ranges::find(holders, request.holder_id(), &v1::Member::id);
  const auto has_holder = [&](const v1::Manifest::Shard& shard) {
    return shard.holder() >= 0 && shard.holder() < holders.size();
  };
  if (holder == holders.end() || !std::ranges::all_of(request.manifest().shards(), has_holder)) {
    return InvalidArgument("the request is malformed");
  }
  HolderOf(*holder);
  ModelOf(name).ledger.Restore(request.manifest(), static_cast<int>(holder - holders.begin()),
                               request.on_disk());
  return absl::OkStatus();
}

absl::Status Catalog::Offer(const ModelName& name, const v1::ShardOffer& offer) {
  FERRY_ASSIGN_OR_RETURN(const auto age, TimeOf(offer.publisher_age()));
  FERRY_ASSIGN_OR_RETURN(const auto timeout, TimeOf(offer.timeout()));
  if (offer.rank() < 0 || offer.rank() >= offer.rank_count() || offer.rank_count() > kMaxRanks) {
    return InvalidArgument("the offer is malformed");
  }
  HolderOf(offer.holder());
  Model& model = ModelOf(name);
  const Clock::time_point now = Clock::now();
  if (auto manifest = model.ledger.Offer({offer, now - age, now}, now + timeout)) {
    model.checks.Run([this, name, manifest = *std::move(manifest)] { Check(name, manifest); });
  }
  return absl::OkStatus();
}

void Catalog::Check(const ModelName& name, const v1::Manifest& manifest) {
  const auto layout = layouts_.Of(manifest, stopping_.get_token());
  Deferred after;
  const std::lock_guard lock(mutex_);
  if (layout.ok()) {
    ModelOf(name).ledger.Conclude(manifest, layout->get());
  } else {
    ModelOf(name).ledger.Conclude(manifest, layout.status());
  }
  Review(name, after);
}

absl::Status Catalog::Hold(const ModelName& name, const Request::Find& request,
                           WeightsReply& reply) {
  FERRY_ASSIGN_OR_RETURN(const auto hold, TimeOf(request.hold()));
  FERRY_ASSIGN_OR_RETURN(const auto wait, TimeOf(request.selector().wait()));
  const Clock::time_point now = Clock::now();
  ModelOf(name).readers.push_back({request, std::move(reply), now + hold, now + wait});
  return absl::OkStatus();
}

// Answers the readers that need wait no longer, and sets the alarm for the next deadline.
void Catalog::Review(ModelName name, Deferred& after) {
  Model& model = ModelOf(name);
  const Clock::time_point now = Clock::now();
  Clock::time_point next = model.ledger.Expire(now);
  // This may be a restart, in which case the holders have yet to say what they have.
  const Cluster& cluster = peers_.cluster();
  const Clock::time_point settled = cluster.settled_at();
  const Clock::time_point rebuilt =
      cluster.self().address().empty()
          ? started_
          : started_ + absl::ToChronoNanoseconds(cluster.peer_timeout());
  model.readers.remove_if([&](Reader& reader) {
    Ledger::Finding finding = model.ledger.Find(reader.request);
    const bool may_come = absl::IsDeadlineExceeded(finding.otherwise) || now < rebuilt;
    // A job that resumed from an older version would lose steps without a word.
    const bool is_premature = now < settled || (finding.newer_may_return && now < rebuilt);
    const bool may_improve =
        (finding.is_usable ? is_premature : may_come) && now < reader.waits_until;
    const bool waits = finding.is_imminent || may_improve;
    if (waits && now < reader.held_until) {
      for (const Clock::time_point time :
           {reader.held_until, reader.waits_until, settled, rebuilt}) {
        if (time > now) next = std::min(next, time);
      }
      return false;
    }
    absl::StatusOr<v1::WeightsResponse> answer = v1::WeightsResponse();
    const bool asks_again =
        may_improve || (waits && !finding.is_usable && now < reader.waits_until);
    if (!asks_again && finding.manifest) *answer->mutable_manifest() = *std::move(finding.manifest);
    if (!asks_again && !answer->has_manifest()) answer = finding.otherwise;
    after.Reply(std::move(reader.reply), std::move(answer));
    return true;
  });

  loop_.Cancel(model.alarm);
  if (model.readers.empty() && model.ledger.is_blank()) {
    models_.erase(name);
    return;
  }
  if (next == Clock::time_point::max()) return;
  model.alarm = loop_.After(absl::FromChrono(next - now), [this, name] {
    Deferred later;
    const std::lock_guard lock(mutex_);
    Review(name, later);
  });
}

v1::WeightsResponse Catalog::List(const ModelName& name) {
  v1::WeightsResponse response;
  for (const auto& [other, model] : models_) {
    if (other.name_space != name.name_space || (!name.model.empty() && other != name)) continue;
    for (v1::VersionInfo& info : model.ledger.List()) *response.add_versions() = std::move(info);
  }
  return response;
}

// Any daemon may have a reader's copy. The answer waits until each has freed its part, or has
// failed to answer once.
void Catalog::Drop(const ModelName& name, const v1::DropVersionsRequest& request,
                   WeightsReply reply, Deferred& after) {
  v1::Verdict verdict;
  name.WriteTo(verdict).set_dropped(true);
  verdict.set_dropped_model(!request.has_version());
  absl::StatusOr<v1::WeightsResponse> response = v1::WeightsResponse();
  const auto version = request.has_version() ? std::optional(request.version()) : std::nullopt;
  for (v1::VersionInfo& info : ModelOf(name).ledger.Drop(version)) {
    verdict.add_retired_version_ids(info.id());
    *response->add_versions() = std::move(info);
  }
  if (response->versions().empty()) {
    response = absl::NotFoundError((version ? name.ToString(*version) : name.ToString()) +
                                   " is not there; list the versions to see what is");
  }
  const Join told([response, reply = std::move(reply)](const absl::Status&) mutable {
    reply(std::move(response));
  });
  for (const v1::Member& member : peers_.cluster().Members()) Tell(member, verdict, told.Part());
  after.Add([told] {});
}

Catalog::Model& Catalog::ModelOf(const ModelName& name) {
  if (const auto known = models_.find(name); known != models_.end()) return known->second;
  const auto tell = [this](const v1::Member& holder, const v1::Verdict& verdict) {
    // One that has been lost says what it has when it joins again.
    if (holders_.contains(holder.id())) Tell(holder, verdict);
  };
  // From the clock, so that they are above any that an earlier coordinator has given to a reader.
  const auto last_serial = static_cast<uint64_t>(absl::ToUnixMicros(absl::Now()));
  return models_
      .try_emplace(name, Ledger(name, peers_.cluster().self().id(), last_serial, tell),
                   Strand(blocking_))
      .first->second;
}

Catalog::Holder& Catalog::HolderOf(const v1::Member& member) {
  const auto [holder, is_new] = holders_.try_emplace(member.id(), member, Strand(blocking_));
  if (is_new && !peers_.IsSelf(member)) {
    holder->second.verdicts.Run([this, member] {  // Outside the lock, since it may call back.
      peers_.cluster().liveness().Watch(
          member, reinterpret_cast<uintptr_t>(this),
          [this, member](const std::string& cause) { Forget(member, cause); });
    });
  }
  return holder->second;
}

void Catalog::Tell(const v1::Member& member, const v1::Verdict& verdict, Done on_first_try) {
  if (stopping_.stop_requested()) return;
  v1::WeightsRequest request;
  *request.mutable_verdict() = verdict;
  const Holder& holder = HolderOf(member);
  holder.verdicts.Run([this, member, request = std::move(request), lost = holder.lost.get_token(),
                       on_first_try = std::move(on_first_try)]() mutable {
    while (!lost.stop_requested()) {
      const absl::Status status = peers_.Ask(member, request, lost).status();
      if (on_first_try) std::exchange(on_first_try, nullptr)(status);
      if (!absl::IsUnavailable(status) || !Pause(kRetryPause, lost).ok()) return;
    }
  });
}

void Catalog::Forget(const v1::Member& member, const std::string& cause) {
  Deferred after;
  const std::lock_guard lock(mutex_);
  if (const auto holder = holders_.extract(member.id())) holder.mapped().lost.request_stop();
  for (auto next = models_.begin(); next != models_.end();) {
    auto& [name, model] = *next++;
    model.ledger.OnHolderLost(member, cause);
    Review(name, after);
  }
}

void Catalog::Describe(google::protobuf::RepeatedPtrField<v1::ModelStatus>& models) {
  const std::lock_guard lock(mutex_);
  for (const auto& [name, model] : models_) {
    const std::vector<v1::VersionInfo> versions = model.ledger.List();
    if (versions.empty()) continue;
    const v1::VersionInfo newest = std::ranges::max(versions, {}, &v1::VersionInfo::serial);
    v1::ModelStatus& status = *models.Add();
    status.set_namespace_(name.name_space);
    status.set_name(name.model);
    status.set_version(newest.version());
    status.set_serial(newest.serial());
    status.set_size_bytes(newest.size_bytes());
    status.set_unavailable_reason(newest.unavailable_reason());
    status.set_on_disk(newest.on_disk());
    status.set_version_count(static_cast<int>(versions.size()));
  }
}

int64_t Catalog::size() {
  const std::lock_guard lock(mutex_);
  return std::ssize(models_);
}

void Catalog::Stop() {
  Deferred after;
  const std::lock_guard lock(mutex_);
  stopping_.request_stop();
  for (auto& [id, holder] : holders_) holder.lost.request_stop();
  for (auto& [name, model] : models_) {
    for (Reader& reader : std::exchange(model.readers, {})) {
      after.Reply(std::move(reader.reply), StoppedError());
    }
  }
}

}  // namespace ferry::server
