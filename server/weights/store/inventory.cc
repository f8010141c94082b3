#include "server/weights/store/inventory.h"

#include <algorithm>
#include "server/cluster/fan_out.h"

namespace ferry::server {
namespace {

using Files = Inventory::Actions::Files;

constexpr size_t kMostCached = 64;
constexpr size_t kMostFailures = 64;

}  // namespace

std::vector<ShardId> Inventory::Part::ShardIds() const {
  std::vector<ShardId> ids;
  for (const v1::Manifest::Shard& shard : manifest->shards()) {
    if (shard.holder() == holder) ids.push_back(IdOf(shard));
  }
  return ids;
}

void Inventory::Load(Part part) {
  NoteSerial(part.manifest->info().serial());
  const VersionId id = IdOf(*part.manifest);
  versions_[id] = {.part = std::move(part), .disk = v1::DISK_STATE_UNVERIFIED};
}

void Inventory::Load(const v1::StoredDrops& stored) {
  for (const v1::Drop& drop : stored.drops()) {
    NoteSerial(drop.serial());
    drops_.Add(drop);
  }
  for (const v1::ModelUser& user : stored.users()) users_.Apply(user);
}

void Inventory::Load(const v1::StoredMarks& stored) {
  for (const v1::Mark& mark : stored.marks()) Learn(mark);
}

v1::StoredMarks Inventory::MarksToRecord() const {
  v1::StoredMarks stored;
  marks_.CopyTo(*stored.mutable_marks());
  return stored;
}

v1::StoredDrops Inventory::DropsToRecord() const {
  v1::StoredDrops stored;
  drops_.CopyTo(*stored.mutable_drops());
  users_.CopyTo(*stored.mutable_users());
  return stored;
}

void Inventory::Add(const ModelName& name, v1::ShardOffer offer, Instant now) {
  std::shared_ptr<Publisher>& publisher = publishers_[PublisherOf(offer)];
  if (publisher == nullptr) publisher = std::make_shared<Publisher>();
  publisher->models.insert(name);
  publisher->last_publish = now;
  publisher->is_only_guest &= offer.guest();
  const ShardId id = IdOf(offer);
  pending_[id] = {name, std::move(offer), publisher, now, ++published_count_};
}

void Inventory::Ready(ShardId shard_id) {
  const auto pending = pending_.find(shard_id);
  if (pending == pending_.end()) return;
  pending->second.is_ready = true;
  EnqueueOffer(pending->second);
}

Inventory::Actions Inventory::Fail(ShardId shard_id, const absl::Status& error) {
  Actions actions;
  Fail(shard_id, error, actions);
  return actions;
}

void Inventory::Fail(ShardId shard_id, const absl::Status& error, Actions& actions) {
  const auto pending = pending_.extract(shard_id);
  if (!pending) return;
  if (failures_.size() >= kMostFailures) failures_.erase(failures_.begin());
  failures_[pending.mapped().name] = std::string(error.message());
  std::erase_if(outbox_, [&](const News& one) { return IdOf(one.offer()) == shard_id; });
  actions.outcomes.emplace_back(shard_id, error);
}

absl::Status Inventory::CheckNotFenced(const ModelName& name, const v1::ShardOffer& offer) const {
  const auto publisher = publishers_.find(PublisherOf(offer));
  if (publisher == publishers_.end()) return absl::OkStatus();
  const auto fenced = publisher->second->fenced.find({name, offer.launch(), offer.run()});
  return fenced == publisher->second->fenced.end() ? absl::OkStatus() : fenced->second;
}

void Inventory::OnPublisherEnded(ClientId publisher_id, const std::string& cause_of_death) {
  const auto ended = publishers_.extract(publisher_id);
  if (!ended) return;
  ended.mapped()->ended = ended.mapped()->last_publish;
  ended.mapped()->cause_of_death = cause_of_death;
  News news;
  news.mutable_publisher_ended()->set_publisher_id(Raw(publisher_id));
  news.mutable_publisher_ended()->set_cause_of_death(cause_of_death);
  for (const ModelName& name : ended.mapped()->models) Enqueue(name, news);
}

absl::Status Inventory::AnswerRollCall(ShardId shard_id, const Coming& others,
                                       uint64_t process_set) {
  const auto pending = pending_.find(shard_id);
  if (pending == pending_.end()) return absl::AbortedError("one of its shards has been given up");
  const Publisher& publisher = *pending->second.publisher;
  if (others.IsAfter(publisher.ended.value_or(kNever), !publisher.cause_of_death.empty())) {
    return LeftBeforeAgreeingError(pending->second.offer.rank());
  }
  pending->second.answered_process_set = process_set;
  return absl::OkStatus();
}

std::vector<const Inventory::Pending*> Inventory::PendingInOrder() const {
  std::vector<const Pending*> all;
  for (const auto& [id, pending] : pending_) all.push_back(&pending);
  std::ranges::sort(all, {}, &Pending::number);
  return all;
}

Inventory::Backlog Inventory::BacklogOf(const ModelName& name, int rank) const {
  Backlog backlog = {.is_stuck = is_unanswered_ || failures_.contains(name)};
  for (const auto& [id, pending] : pending_) {
    if (pending.offer.rank() != rank || pending.name != name) continue;
    ++backlog.count;
    backlog.oldest = std::min(backlog.oldest, pending.published);
  }
  return backlog;
}

Inventory::Actions Inventory::TrimBacklog(const ModelName& name, int rank, int count) {
  Actions actions;
  int excess = BacklogOf(name, rank).count - count;
  for (const Pending* const pending : PendingInOrder()) {
    if (excess <= 0) break;
    if (pending->offer.rank() != rank || pending->name != name) continue;
    const ShardId id = IdOf(pending->offer);
    if (!pending->was_sent) {
      Fail(id,
           DidNotCommitError(name, pending->offer.version(),
                             absl::AbortedError("it was superseded by later publishes before the "
                                                "coordinator answered; check that it runs")),
           actions);
      --excess;
    } else if (!std::exchange(pending_.at(id).is_withdrawn, true)) {
      News news;
      news.mutable_withdraw()->set_shard_id(Raw(id));
      Enqueue(name, news);
      if (!is_unanswered_) --excess;
    }
  }
  return actions;
}

void Inventory::OnSaved(VersionId version_id, const absl::Status& outcome) {
  const auto found = versions_.find(version_id);
  if (found == versions_.end()) return;
  Version& version = found->second;
  version.disk = outcome.ok() ? v1::DISK_STATE_VERIFIED : v1::DISK_STATE_NONE;
  version.save_error = outcome;
  if (outcome.ok() || version.is_in_memory) {
    EnqueueReport(version);
  } else {
    EnqueueGone(version, v1::DISK_STATE_NONE, outcome);
    versions_.erase(found);
  }
}

Inventory::Actions Inventory::OnVerified(VersionId version_id, const absl::Status& outcome) {
  Actions actions;
  if (outcome.ok()) OnSaved(version_id, outcome);
  const auto found = versions_.find(version_id);
  if (outcome.ok() || found == versions_.end()) return actions;
  EnqueueGone(found->second, v1::DISK_STATE_UNKNOWN, outcome);
  actions.releases.push_back({found->second.part});
  versions_.erase(found);
  return actions;
}

void Inventory::OnCached(const ModelName& name, const v1::VersionInfo& info) {
  NoteSerial(info.serial());
  if (std::ranges::count(cached_, std::pair(name, IdOf(info))) > 0) return;
  cached_.emplace_back(name, IdOf(info));
  if (cached_.size() > kMostCached) cached_.pop_front();
  News news;
  news.mutable_cached()->set_version_id(info.id());
  Enqueue(name, news);
}

absl::Status Inventory::SetReader(const v1::ClientReader& state) {
  FERRY_ASSIGN_OR_RETURN(const LocalReaders::Changes changes, readers_.Set(state));
  EnqueueReaders(changes);
  return absl::OkStatus();
}

Inventory::Actions Inventory::Drain() {
  Actions actions;
  is_draining_ = has_state_dir_;
  std::multimap<uint64_t, Version*, std::greater<>> newest_first;
  for (auto& [id, version] : versions_) {
    if (!is_draining_ || version.disk != v1::DISK_STATE_NONE || version.is_saved_unasked) continue;
    newest_first.emplace(version.part.manifest->info().serial(), &version);
  }
  for (const auto& [serial, version] : newest_first) {
    version->is_saved_unasked = true;
    Save(*version, actions);
  }
  return actions;
}

void Inventory::Enqueue(const ModelName& name, News news) {
  outbox_.push_back(std::move(name.WriteTo(news)));
}

void Inventory::EnqueueOffer(const Pending& pending) {
  News news;
  news.mutable_offer()->set_shard_id(pending.offer.shard_id());
  Enqueue(pending.name, news);
}

void Inventory::EnqueueReport(const Version& version) {
  News news;
  news.mutable_report()->set_version_id(version.part.manifest->info().id());
  Enqueue(version.part.name, news);
}

void Inventory::EnqueueGone(const Version& version, v1::DiskState disk, const absl::Status& error) {
  News news;
  v1::CatalogRequest::Report& report = *news.mutable_report();
  report.set_version_id(version.part.manifest->info().id());
  report.set_holder(version.part.holder);
  report.set_disk(disk);
  report.set_is_gone(true);
  *report.mutable_error() = ToProto(error);
  Enqueue(version.part.name, news);
}

// A Hello has all the readers, so it takes the place of changes that would pile up.
void Inventory::EnqueueReaders(const LocalReaders::Changes& changes) {
  for (const v1::ClientReader& change : changes) {
    if (constexpr size_t kLongestOutbox = 1024; is_unanswered_ || outbox_.size() > kLongestOutbox) {
      needs_hello_ = true;
      return;
    }
    News news;
    *news.mutable_reader() = change;
    Enqueue(ModelName::Of(change.reader()), news);
  }
}

// False if the news no longer matters.
bool Inventory::FillIn(News& news, Instant now) {
  if (news.has_reader()) {
    readers_.Refresh(*news.mutable_reader());
  } else if (news.has_publisher_ended()) {
    // The coordinator needs the end time only if the publisher has pending shards.
    for (const auto& [id, pending] : pending_) {
      if (pending.offer.publisher_id() != news.publisher_ended().publisher_id()) continue;
      *news.mutable_publisher_ended()->mutable_ago() =
          ToDurationProto(now - pending.publisher->ended.value_or(now));
    }
  } else if (news.has_offer()) {
    const auto found = pending_.find(IdOf(news.offer()));
    if (found == pending_.end()) return false;
    Pending& pending = found->second;
    Publisher& publisher = *pending.publisher;
    if (!std::exchange(pending.was_sent, true)) {
      pending.first_session_id = session_id_;
      pending.first_serial = last_serial_;
    }
    v1::ShardOffer& offer = *news.mutable_offer() = pending.offer;
    if (pending.first_session_id != session_id_)
      offer.set_first_offered_after(pending.first_serial);
    if (publisher.bound_to_process_set.contains(pending.name)) {
      offer.set_bound_to_process_set(publisher.bound_to_process_set.at(pending.name));
    }
    const Period age = now - pending.published;
    *offer.mutable_timeout() = ToDurationProto(PeriodOf(offer.timeout()) - age);
    if (offer.has_worker_age()) {
      *offer.mutable_worker_age() = ToDurationProto(PeriodOf(offer.worker_age()) + age);
    }
    *offer.mutable_process_age() = ToDurationProto(PeriodOf(offer.process_age()) + age);
    *offer.mutable_publisher_age() = ToDurationProto(PeriodOf(offer.publisher_age()) + age);
    if (publisher.ended) *offer.mutable_ended_ago() = ToDurationProto(now - *publisher.ended);
    offer.set_publisher_died(!publisher.cause_of_death.empty());
  } else if (news.has_report() && !news.report().is_gone()) {
    const auto found = versions_.find(IdOf(news.report()));
    if (found == versions_.end()) return false;
    Version& version = found->second;
    v1::CatalogRequest::Report& report = *news.mutable_report();
    report.set_holder(version.part.holder);
    report.set_disk(version.disk);
    report.clear_error();
    if (!version.save_error.ok()) *report.mutable_error() = ToProto(version.save_error);
    const v1::Manifest& manifest = *version.part.manifest;
    const bool is_brief =
        manifest.holders_size() > kFanOut && !std::exchange(version.is_manifest_wanted, false);
    if (!version.is_known) *report.mutable_manifest() = is_brief ? BriefOf(manifest) : manifest;
    version.was_announced |= !version.is_known;
  }
  return true;
}

std::optional<v1::CatalogRequest> Inventory::NextRequest(Instant now) {
  in_flight_ = {};
  News& request = in_flight_;
  if (std::exchange(needs_hello_, false)) {
    v1::CatalogRequest::Hello& hello = *request.mutable_hello();
    *hello.mutable_member() = self_;
    hello.set_has_state_dir(has_state_dir_);
    drops_.CopyTo(*hello.mutable_drops());
    users_.CopyTo(*hello.mutable_users());
    marks_.CopyTo(*hello.mutable_marks());
    for (v1::ClientReader& state : readers_.All()) *hello.add_readers() = std::move(state);
  } else {
    while (session_id_ != 0 && !outbox_.empty() && !FillIn(outbox_.front(), now)) {
      outbox_.pop_front();
    }
    if (session_id_ == 0 || outbox_.empty()) return std::nullopt;
    in_flight_ = std::move(outbox_.front());
    outbox_.pop_front();
  }
  request.set_session_id(session_id_);
  request.set_sequence(++sent_sequence_);
  request.set_last_serial(last_serial_);
  return request;
}

Inventory::Actions Inventory::OnAnswer(const absl::StatusOr<v1::WeightsResponse>& answer) {
  Actions actions;
  const News& sent = in_flight_;
  is_unanswered_ = absl::IsUnavailable(answer.status());
  if (sent.has_hello()) {
    needs_hello_ |= !answer.ok();
    if (answer.ok()) {
      if (answer->session_id() != session_id_) BeginSession(answer->session_id());
      NoteSerial(answer->last_serial());
      for (const v1::Drop& drop : answer->drops()) Learn(drop, actions);
      for (const v1::Mark& mark : answer->marks()) {
        actions.must_record_marks |= Learn(mark) && has_state_dir_;
      }
    } else if (!is_unanswered_) {
      for (const Pending* const pending : PendingInOrder()) {
        if (!pending->was_sent) Fail(IdOf(pending->offer), answer.status(), actions);
      }
    }
  } else if (is_unanswered_ || (answer.ok() && answer->needs_hello())) {
    needs_hello_ |= answer.ok();
    outbox_.push_front(std::move(in_flight_));
  } else if (sent.has_offer()) {
    if (!answer.ok()) Fail(IdOf(sent.offer()), answer.status(), actions);
  } else if (const auto version = versions_.find(IdOf(sent.report()));
             version != versions_.end() && sent.report().has_manifest() && answer.ok()) {
    if (answer->needs_manifest()) {
      version->second.is_manifest_wanted = true;
      outbox_.push_front(std::move(in_flight_));
      return actions;
    }
    version->second.is_known = version->second.is_confirmed = true;
    if (answer->set_aside()) Remove(version->first, Files::kSetAside, true, actions);
  }
  return actions;
}

// The new coordinator, or the old one that has forgotten this daemon, is told everything.
void Inventory::BeginSession(uint64_t session_id) {
  session_id_ = session_id;
  heard_sequence_ = 0;
  std::deque<News> kept = std::exchange(outbox_, {});
  std::erase_if(kept,
                [](const News& one) { return !one.has_publisher_ended() && !one.has_reader(); });

  // First, since a guest must not publish over a trainer that is between two steps.
  for (const auto& [id, publisher] : publishers_) {
    if (publisher->is_only_guest) continue;
    News news;
    news.mutable_publisher_lives()->set_publisher_id(Raw(id));
    for (const ModelName& name : publisher->models) Enqueue(name, news);
  }
  // Report the newest first, or the coordinator could meanwhile give a reader an older version.
  std::multimap<uint64_t, Version*, std::greater<>> newest_first;
  for (auto& [id, version] : versions_) {
    version.is_known = version.was_announced = false;
    newest_first.emplace(version.part.manifest->info().serial(), &version);
  }
  for (const auto& [serial, version] : newest_first) EnqueueReport(*version);
  for (const Pending* const pending : PendingInOrder()) {
    if (pending->answered_process_set != 0) {
      pending->publisher->bound_to_process_set.emplace(pending->name,
                                                       pending->answered_process_set);
    }
    if (pending->is_ready) EnqueueOffer(*pending);
    News news;
    news.mutable_withdraw()->set_shard_id(pending->offer.shard_id());
    if (pending->is_withdrawn) Enqueue(pending->name, news);
  }
  outbox_.insert(outbox_.end(), kept.begin(), kept.end());
  for (const auto& [name, version_id] : cached_) {
    News news;
    news.mutable_cached()->set_version_id(Raw(version_id));
    Enqueue(name, news);
  }
}

absl::StatusOr<Inventory::Actions> Inventory::Hear(const v1::CatalogUpdate& update) {
  if (session_id_ == 0 || update.session_id() != session_id_) {
    needs_hello_ = true;
    return absl::UnavailableError("this daemon has no such session with the coordinator");
  }
  Actions actions;
  if (update.sequence() <= heard_sequence_) return actions;
  heard_sequence_ = update.sequence();
  const ModelName name = ModelName::Of(update);

  // First, since a commit that this daemon hears of late may be retired in the same update.
  if (update.has_committed()) Commit(name, update.committed(), actions);
  for (const v1::Drop& drop : update.drops()) Learn(drop, actions);
  for (const v1::ModelUser& user : update.users()) users_.Apply(user);
  actions.must_record_drops |= has_state_dir_ && !update.users().empty();
  for (const v1::Mark& mark : update.marks()) Learn(mark);
  actions.must_record_marks = has_state_dir_ && !update.marks().empty();
  if (update.has_uncache()) Uncache(update.uncache(), actions);
  for (const uint64_t id : update.replaced_version_ids())
    Remove(VersionId{id}, Files::kErase, false, actions);
  for (const uint64_t id : update.discarded_version_ids()) {
    const auto found = versions_.find(VersionId{id});
    if (found == versions_.end()) continue;
    Version& version = found->second;
    // The coordinator does not know that Drain() saved this version. Keep it, and report again.
    if (version.is_saved_unasked && version.disk != v1::DISK_STATE_NONE) {
      version.is_known = false;
      EnqueueReport(version);
      Shelve(version, actions);
    } else {
      Remove(VersionId{id}, Files::kErase, false, actions);
    }
  }
  for (const uint64_t id : update.shelved_version_ids()) {
    if (versions_.contains(VersionId{id})) Shelve(versions_.at(VersionId{id}), actions);
  }
  for (const uint64_t id : update.failed_shard_ids()) {
    const auto pending = pending_.find(ShardId{id});
    if (pending != pending_.end() && update.fenced()) {
      const v1::ShardOffer& offer = pending->second.offer;
      pending->second.publisher->fenced[{name, offer.launch(), offer.run()}] =
          FromProto(update.error());
    }
    Fail(ShardId{id}, FromProto(update.error()), actions);
  }
  if (const auto found = versions_.find(VersionId{update.save_version_id()});
      found != versions_.end()) {
    Save(found->second, actions);
  }
  if (is_draining_) std::ranges::move(Drain().saves, std::back_inserter(actions.saves));
  return actions;
}

void Inventory::Commit(const ModelName& name, const v1::Manifest& manifest, Actions& actions) {
  NoteSerial(manifest.info().serial());
  const ManifestPointer shared = std::make_shared<v1::Manifest>(manifest);
  for (const v1::Manifest::Shard& shard : manifest.shards()) {
    const auto pending = pending_.extract(IdOf(shard));
    if (!pending) continue;
    actions.outcomes.emplace_back(IdOf(shard), shared);
    pending.mapped().publisher->bound_to_process_set.erase(name);
    failures_.erase(name);
    if (versions_.contains(IdOf(manifest))) continue;
    versions_[IdOf(manifest)] = {.part = {name, shared, shard.holder()},
                                 .is_in_memory = true,
                                 .is_confirmed = true,
                                 .is_known = true};
  }
}

void Inventory::Save(Version& version, Actions& actions) {
  version.save_error =
      has_state_dir_
          ? absl::OkStatus()
          : absl::FailedPreconditionError("the daemon has no --state_dir; start it with one");
  if (version.disk == v1::DISK_STATE_WRITING) return;
  if (version.disk != v1::DISK_STATE_NONE || !has_state_dir_) return EnqueueReport(version);
  version.disk = v1::DISK_STATE_WRITING;
  actions.saves.push_back(version.part);
}

void Inventory::Shelve(Version& version, Actions& actions) {
  version.is_in_memory = false;
  actions.releases.push_back({version.part});
  if (version.disk != v1::DISK_STATE_NONE) return;
  EnqueueGone(version, v1::DISK_STATE_NONE,
              absl::UnavailableError("the version could not be saved"));
  versions_.erase(IdOf(*actions.releases.back().part.manifest));
}

void Inventory::Remove(VersionId version_id, Files files, bool is_dropped, Actions& actions) {
  const auto version = versions_.extract(version_id);
  if (!version) return;
  // A report with its manifest may have crossed the update, and have listed the version again.
  if (version.mapped().was_announced && !is_dropped) {
    EnqueueGone(version.mapped(), v1::DISK_STATE_NONE,
                absl::UnavailableError("the version was retired"));
  }
  actions.releases.push_back({std::move(version.mapped().part), files, is_dropped});
}

void Inventory::Learn(const v1::Drop& drop, Actions& actions) {
  // Erase even for a known drop: the files may have survived a crash, or have been restored.
  for (const uint64_t id : drop.version_ids()) Remove(VersionId{id}, Files::kErase, true, actions);
  if (!drops_.Add(drop)) return;
  NoteSerial(drop.serial());
  actions.must_record_drops = has_state_dir_;
  Uncache(drop, actions);
  // Report the versions that the drop may cover: only the coordinator knows which came first.
  for (auto& [id, version] : versions_) {
    const v1::VersionInfo& info = version.part.manifest->info();
    if (!Covers(drop, version.part.name, info.version(), info.serial())) continue;
    version.is_known = version.is_confirmed = false;
    EnqueueReport(version);
  }
}

// False if it is no news.
bool Inventory::Learn(const v1::Mark& mark) {
  NoteSerial(std::max(mark.serial(), mark.removed_serial()));
  return marks_.Add(mark);
}

void Inventory::Uncache(const v1::Drop& drop, Actions& actions) {
  actions.drops.push_back(drop);
  if (drop.has_version()) return;
  const ModelName name = ModelName::Of(drop);
  const auto is_of_model = [&](const auto& entry) { return std::get<0>(entry.first) == name; };
  for (auto& [id, publisher] : publishers_) std::erase_if(publisher->fenced, is_of_model);
  failures_.erase(name);
}

void Inventory::AddTo(const ModelName& name, VersionSearch::Local& local) const {
  local.self = self_;
  local.last_serial = last_serial_;
  std::erase_if(local.cached, [&](const ManifestPointer& one) { return drops_.Lists(IdOf(*one)); });
  for (const auto& [id, version] : versions_) {
    if (version.part.name != name) continue;
    if (version.is_confirmed) local.held.push_back(version.part.manifest);
    local.has_unconfirmed |= !version.is_confirmed;
  }
  const std::vector<v1::Mark> marks = marks_.Of(name);
  for (ManifestPointer& manifest : local.cached) manifest = WithRollback(manifest, marks);
  for (ManifestPointer& manifest : local.held) manifest = WithRollback(manifest, marks);
}

std::vector<VersionId> Inventory::VersionIdsOf(const ModelName& name) const {
  std::vector<VersionId> ids;
  for (const auto& [id, version] : versions_) {
    if (version.part.name == name) ids.push_back(id);
  }
  return ids;
}

}  // namespace ferry::server
