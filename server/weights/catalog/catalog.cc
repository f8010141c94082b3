#include "server/weights/catalog/catalog.h"

#include "core/limits.h"
#include "server/cluster/fan_out.h"

namespace ferry::server {
namespace {

using Request = v1::CatalogRequest;

// A daemon that holds no version knows only the serial from its last Hello. If that serial is ahead
// of ours, skip this many more: the previous coordinator may have gone on to use them.
constexpr uint64_t kUnseenCommits = uint64_t{1} << 24;

constexpr std::chrono::milliseconds kManifestPatience(100);

absl::Status StoppedError() { return absl::UnavailableError("the coordinator has shut down"); }

absl::Status UnheardHolderError(const ModelName& name, const std::string& node) {
  return absl::UnavailableError(absl::StrFormat(
      "%s was saved on node %s, which has not reported it since the coordinator restarted; bring "
      "that node back, or drop the model to start afresh",
      name.ToString(), Quote(node)));
}

}  // namespace

Catalog::Catalog(Options options, Hooks hooks)
    : options_(options),
      hooks_(std::move(hooks)),
      last_serial_(kLowestSerial),
      last_id_(Raw(options.member_id) / 2),
      users_(options.member_id, std::bind_front(&Catalog::TellKeeper, this)),
      relays_(options.last_serial + 1) {
  NoteSerial(options.last_serial);
}

void Catalog::NoteSerial(uint64_t serial) {
  if (serial <= kHighestSerial) last_serial_ = std::max(last_serial_, serial);
}

void Catalog::Serve(const Request& request, WeightsReply reply, Step step) {
  if (is_stopped_) return step.after.Reply(std::move(reply), StoppedError());
  // Serve nothing before our own daemon's Hello, which brings the drops recorded on its disk.
  if (settled_at_ == kNever && IdOf(request.hello().member()) != options_.member_id) {
    // A daemon asks again, but a client would get the error, so a client's request waits instead.
    if (request.has_list() || request.has_list_readers() || request.has_drop() ||
        request.has_add_mark() || request.has_untag()) {
      held_until_settled_.emplace_back(request, std::move(reply));
      return;
    }
    return step.after.Reply(std::move(reply),
                            absl::UnavailableError("the coordinator is still starting"));
  }
  if (request.last_serial() > last_serial_) NoteSerial(request.last_serial() + kUnseenCommits);
  const bool changes_versions =
      request.has_offer() || request.has_drop() || request.has_add_mark() || request.has_untag();
  if (changes_versions && step.now < settled_at_) {
    held_until_settled_.emplace_back(request, std::move(reply));
    return;
  }

  if (request.has_find_parent() || request.has_look_up_parent()) {
    v1::WeightsResponse response;
    *response.mutable_parent() = request.has_find_parent()
                                     ? relays_.Assign(request.find_parent())
                                     : relays_.LookUp(request.look_up_parent());
    return step.after.Reply(std::move(reply), std::move(response));
  }
  const ModelName name = ModelName::Of(request);
  if (request.has_hello()) {
    step.after.Reply(std::move(reply), Greet(request, step));
  } else if (request.has_list()) {
    step.after.Reply(std::move(reply), List(name, request.list().page_token()));
  } else if (request.has_drop()) {
    Drop(name, request.drop(), std::move(reply), step);
  } else if (request.has_add_mark()) {
    AddMark(name, request.add_mark(), std::move(reply), step);
  } else if (request.has_untag()) {
    Untag(name, request.untag(), std::move(reply), step);
  } else if (request.has_list_readers()) {
    step.after.Reply(std::move(reply), ListReaders(name));
  } else if (request.has_await_disk() || request.has_await_readers()) {
    StartWatch(request, std::move(reply), step);
  } else if (request.has_find()) {
    const Request::Find& find = request.find();
    // Later commits must exceed the reader's serial. Ignore a huge one, which would use them up.
    if (const uint64_t seen = find.selector().newer_than(); seen < kHighestSerial / 2) {
      NoteSerial(seen);
    }
    Lookup lookup = {find, std::move(reply), step.now + PeriodOf(find.hold()),
                     step.now + PeriodOf(find.selector().wait())};
    Model& model = ModelOf(name);
    if (!Answer(name, lookup, model, step)) model.lookups.push_back(std::move(lookup));
  } else {
    absl::StatusOr<v1::WeightsResponse> response = Record(request, step);
    // A holder serves the versions on its disk as soon as we reply. So reply only once our own
    // daemon has recorded the holder as a user, or a drop after a restart could miss it.
    std::deque<Outgoing>& own = sessions_.at(options_.member_id).outbox;
    if (request.report().has_manifest() && !own.empty()) {
      own.back().held_replies.emplace_back(std::move(reply), std::move(response));
    } else {
      step.after.Reply(std::move(reply), std::move(response));
    }
  }
  Review(name, step);
}

absl::StatusOr<v1::WeightsResponse> Catalog::Greet(const Request& request, Step step) {
  const Request::Hello& hello = request.hello();
  if (settled_at_ == kNever) {
    settled_at_ = step.now + options_.settling;
    rebuilt_at_ = step.now + options_.rebuilding;
  }
  v1::CatalogUpdate news;
  for (const v1::Drop& drop : hello.drops()) {
    NoteSerial(drop.serial());
    if (!drops_.Add(drop)) continue;
    *news.add_drops() = drop;
    ModelOf(ModelName::Of(drop)).versions.Apply(drop, step.now);
    Review(ModelName::Of(drop), step);
  }
  for (const auto& [member_id, session] : sessions_) {
    if (!news.drops().empty()) Tell(member_id, {news});
  }
  Spread({hello.marks().begin(), hello.marks().end()}, nullptr, step);
  // One daemon may have missed a mark, and another the drop of its version.
  std::set<ModelName> to_review;
  for (const v1::Drop& drop : news.drops()) to_review.insert(ModelName::Of(drop));
  for (const v1::Mark& mark : hello.marks()) to_review.insert(ModelName::Of(mark));
  for (const ModelName& name : to_review) {
    Spread(RemovalsOf(name, [&](const v1::Mark& mark) { return drops_.Lists(IdOf(mark)); }),
           nullptr, step);
  }
  for (auto& [name, nodes] : missed_nodes_) nodes.erase(hello.member().name());
  std::erase_if(missed_nodes_, [](const auto& entry) { return entry.second.empty(); });

  Session& session = SessionOf(hello.member(), step);
  session.member = hello.member();
  session.has_state_dir = hello.has_state_dir();
  for (const v1::ModelUser& user : hello.users()) {
    users_.AddKeeper(ModelName::Of(user), IdOf(hello.member()));
    RestoreUser(user, step);
  }
  users_.OnGreeted(hello.member());
  if (request.sequence() > session.last_sequence) {
    session.last_sequence = request.sequence();
    to_review.merge(readers_.RemoveAllOf(IdOf(hello.member())));
    for (const v1::ClientReader& state : hello.readers()) {
      readers_.Set(hello.member(), state);
      to_review.insert(ModelName::Of(state.reader()));
    }
  }
  if (!std::exchange(session.has_greeted, true)) {
    for (const auto& [name, model] : models_) {
      if (!model.watches.empty()) to_review.insert(name);
    }
  }
  for (const ModelName& name : to_review) Review(name, step);
  v1::WeightsResponse response;
  response.set_session_id(session.id);
  response.set_last_serial(last_serial_);
  drops_.CopyTo(*response.mutable_drops());
  marks_.CopyTo(*response.mutable_marks());
  return response;
}

Catalog::Session& Catalog::SessionOf(const v1::Member& member, Step step) {
  const auto [entry, is_new] = sessions_.try_emplace(IdOf(member), member);
  if (is_new) {
    member_ids_[entry->second.id = ++last_id_] = IdOf(member);
    step.after.Add([this, member] { hooks_.watch(member); });
  }
  return entry->second;
}

// Opens a session for a user that was not silent, without waiting for its Hello. A drop then waits
// for that user as for any other member, until the user answers or is lost.
void Catalog::RestoreUser(v1::ModelUser user, Step step) {
  const ModelName name = ModelName::Of(user);
  // The keeper may have missed a drop of the whole model.
  if (drops_.Covers(name, INT64_MIN, user.has_files_since())) user.clear_has_files_since();
  if (user.has_exited() && user.has_files_since() == 0) return;
  if (user.silent_after() != 0 && !sessions_.contains(IdOf(user))) return users_.AddSilent(user);
  users_.Add(name, SessionOf(MemberOf(user), step).member);
  if (user.has_files_since() != 0) users_.NoteFiles(name, IdOf(user), user.has_files_since());
}

absl::StatusOr<v1::WeightsResponse> Catalog::Record(const Request& request, Step step) {
  v1::WeightsResponse response;
  const auto member_id = member_ids_.find(request.session_id());
  if (member_id == member_ids_.end()) {
    response.set_needs_hello(true);
    return response;
  }
  Session& session = sessions_.at(member_id->second);
  if (request.sequence() <= session.last_sequence) {
    return absl::UnavailableError("a retry has overtaken this request");
  }
  session.last_sequence = request.sequence();

  const ModelName name = ModelName::Of(request);
  ModelVersions& versions = ModelOf(name).versions;
  const bool is_holder = request.has_offer() ||
                         (request.report().has_manifest() && !drops_.Lists(IdOf(request.report())));
  if (is_holder) users_.AddHolder(name, IdOf(session.member));
  if (is_holder ||
      (request.has_cached() && !drops_.Lists(VersionId{request.cached().version_id()}))) {
    users_.Add(name, session.member);
  }
  if (request.has_publisher_lives()) {
    versions.Announce(ClientId{request.publisher_lives().publisher_id()}, IdOf(session.member));
  } else if (request.has_offer()) {
    FERRY_RETURN_IF_ERROR(Offer(name, request.offer(), session, step));
  } else if (request.has_reader()) {
    readers_.Set(session.member, request.reader());
  } else if (request.has_withdraw()) {
    versions.Withdraw(ShardId{request.withdraw().shard_id()});
  } else if (request.has_publisher_ended()) {
    versions.OnPublisherEnded(request.publisher_ended(), step.now);
  } else if (request.has_cached()) {
    versions.OnCached(VersionId{request.cached().version_id()}, session.member);
  } else if (!drops_.Lists(IdOf(request.report()))) {
    return Report(name, request.report(), session, step);
  }
  return response;
}

absl::StatusOr<v1::WeightsResponse> Catalog::Report(const ModelName& name, Request::Report report,
                                                    const Session& session, Step step) {
  v1::WeightsResponse response;
  ModelVersions& versions = ModelOf(name).versions;
  const v1::VersionInfo& info = report.manifest().info();
  NoteSerial(info.serial());
  if (report.has_manifest() && CoordinatorOf(report.manifest()) != options_.member_id &&
      drops_.Covers(name, info.version(), info.serial())) {
    response.set_set_aside(true);
    // The drop did not know this version, so it could not remove the version's marks.
    Spread(RemovalsOf(name, [&](const v1::Mark& mark) { return IdOf(mark) == IdOf(report); }),
           nullptr, step);
    return response;
  }
  if (IsBrief(report.manifest()) && !versions.committed().Has(IdOf(report))) {
    // All the holders report at once to a new coordinator, which needs the manifest from only one.
    if (manifests_asked_at_.size() == kFanOut) {
      if (step.now < manifests_asked_at_.front() + kManifestPatience) {
        return absl::UnavailableError("other holders are sending their manifests");
      }
      manifests_asked_at_.pop_front();
    }
    manifests_asked_at_.push_back(step.now);
    response.set_needs_manifest(true);
    return response;
  }
  if (IsBrief(report.manifest())) report.clear_manifest();
  if (!versions.committed().Has(IdOf(report))) manifests_asked_at_.clear();
  FERRY_RETURN_IF_ERROR(versions.OnReport(report, session.member, step.now));
  if (report.disk() >= v1::DISK_STATE_UNVERIFIED && versions.committed().Has(IdOf(report))) {
    users_.NoteFiles(name, IdOf(session.member), last_serial_);
  }
  return response;
}

absl::Status Catalog::Offer(const ModelName& name, const v1::ShardOffer& offer, Session& session,
                            Step step) {
  if (offer.rank() < 0 || offer.rank() >= offer.rank_count() || offer.rank_count() > kMaxRanks) {
    return InvalidArgument("the offer is malformed");
  }
  if (std::exchange(session.last_shard_id, IdOf(offer)) == IdOf(offer)) {
    return absl::OkStatus();
  }
  const bool was_dropped = offer.has_first_offered_after() &&
                           drops_.Covers(name, offer.version(), offer.first_offered_after());
  ModelOf(name).versions.Offer(
      {offer, session.member, session.has_state_dir, was_dropped, step.now}, step.now);
  return absl::OkStatus();
}

void Catalog::OnChecked(const ModelName& name, VersionId version_id,
                        const absl::StatusOr<ModelVersions::Contents>& contents, Step step) {
  ModelVersions& versions = ModelOf(name).versions;
  if (drops_.Lists(version_id)) {
    versions.Conclude(version_id, absl::AbortedError("it was dropped"), 0, step.now);
  } else {
    versions.Conclude(version_id, contents, ++last_serial_, step.now);
  }
  Review(name, step);
}

absl::StatusOr<v1::WeightsResponse> Catalog::List(const ModelName& name,
                                                  const std::string& page_token) const {
  v1::ListCursor cursor;
  if (!cursor.ParseFromString(page_token)) {
    return InvalidArgument("the page token is malformed; give the last next_page_token, or none");
  }
  const ModelName first = {name.name_space, std::max(name.model, cursor.model())};
  const CommittedVersions::Position last = {cursor.is_of_this_coordinator(), cursor.serial(),
                                            VersionId{cursor.id()}};
  v1::WeightsResponse response;
  size_t bytes = 0;
  for (auto model = models_.lower_bound(first); model != models_.end(); ++model) {
    const ModelName& own = model->first;
    if (own.name_space != name.name_space || (!name.model.empty() && own != name)) break;
    const CommittedVersions::Versions& versions = model->second.versions.committed().versions();
    auto next = own.model == cursor.model() ? versions.upper_bound(last) : versions.begin();
    for (; next != versions.end(); ++next) {
      bytes += (*response.add_versions() = next->second.Describe()).ByteSizeLong();
      if (bytes < kPageBytes) continue;
      cursor.set_model(own.model);
      cursor.set_is_of_this_coordinator(next->first.is_of_this_coordinator);
      cursor.set_serial(next->first.serial);
      cursor.set_id(Raw(next->first.id));
      response.set_next_page_token(cursor.SerializeAsString());
      return response;
    }
  }
  return response;
}

void Catalog::Tell(MemberId member_id, Outgoing outgoing) {
  // A lost daemon needs no update: it reports what it has after its next Hello.
  const auto session = sessions_.find(member_id);
  if (session == sessions_.end()) return;
  outgoing.update.set_session_id(session->second.id);
  outgoing.update.set_sequence(++last_id_);
  session->second.outbox.push_back(std::move(outgoing));
  have_news_.insert(member_id);
}

// Batches the changes that arrive while an earlier update to the keeper is in flight.
void Catalog::TellKeeper(MemberId member_id, const v1::ModelUser& user) {
  const auto session = sessions_.find(member_id);
  if (session == sessions_.end()) return;
  std::deque<Outgoing>& outbox = session->second.outbox;
  if (outbox.size() == (session->second.is_sending ? 1 : 0) ||
      outbox.back().update.users().empty()) {
    Tell(member_id, {});
  }
  *outbox.back().update.add_users() = user;
}

void Catalog::Flush(Step step) {
  for (const MemberId member_id : std::exchange(have_news_, {})) {
    const auto found = sessions_.find(member_id);
    if (found == sessions_.end() || found->second.outbox.empty()) continue;
    Session& session = found->second;
    if (std::exchange(session.is_sending, true)) continue;
    step.after.Add([this, member = session.member, update = session.outbox.front().update] {
      hooks_.send(member, update);
    });
  }
}

bool Catalog::IsDue(MemberId member_id, uint64_t sequence) const {
  const auto session = sessions_.find(member_id);
  return session != sessions_.end() && !session->second.outbox.empty() &&
         session->second.outbox.front().update.sequence() == sequence;
}

void Catalog::OnDelivered(MemberId member_id, uint64_t sequence,
                          const absl::StatusOr<v1::WeightsResponse>& answer, Step step) {
  if (!IsDue(member_id, sequence)) return;
  Session& session = sessions_.at(member_id);
  if (Outgoing& sent = session.outbox.front();
      answer.ok() && answer->needs_manifest() && sent.whole_manifest) {
    *sent.update.mutable_committed() = *std::exchange(sent.whole_manifest, nullptr);
    session.is_sending = false;
    have_news_.insert(member_id);
    return Flush(step);
  }
  if (const std::shared_ptr<Dropping>& dropping = session.outbox.front().dropping) {
    if (member_id == options_.member_id && answer.ok()) {
      dropping->is_on_own_disk = answer->has_recorded_drops();
    }
    const auto model = models_.find(dropping->name);
    const bool is_empty = model == models_.end() || (NewestOf(dropping->name) == nullptr &&
                                                     !model->second.versions.has_pending());
    if (answer.ok() && dropping->is_of_whole_model && is_empty)
      users_.Forget(dropping->name, member_id);
    Settle(*dropping, session, !answer.ok() || answer->has_dropped_files(), step);
  }
  if (const std::shared_ptr<Marking>& marking = session.outbox.front().marking) {
    const bool is_on_disk = answer.ok() && answer->has_recorded_marks();
    Settle(*marking, session, is_on_disk, !answer.ok() || (session.has_state_dir && !is_on_disk),
           step);
  }
  std::set<ModelName> have_new_users;
  for (const v1::ModelUser& user : session.outbox.front().update.users()) {
    if (users_.OnTold(member_id, user, answer.ok() && answer->has_recorded_drops())) {
      have_new_users.insert(ModelName::Of(user));
    }
  }
  for (auto& [reply, response] : session.outbox.front().held_replies) {
    step.after.Reply(std::move(reply), std::move(response));
  }
  session.outbox.pop_front();
  session.is_sending = false;
  have_news_.insert(member_id);
  for (const ModelName& name : have_new_users) {
    ModelOf(name).lookups_due = step.now;
    Review(name, step);
  }
  Flush(step);
}

void Catalog::OnMemberLost(MemberId member_id, const std::string& cause, bool may_be_alive,
                           Step step) {
  relays_.OnMemberLost(member_id);
  const auto lost = sessions_.extract(member_id);
  if (!lost) return;
  const Session& session = lost.mapped();
  member_ids_.erase(session.id);
  for (const Outgoing& outgoing : session.outbox) {
    if (outgoing.marking != nullptr) {
      Settle(*outgoing.marking, session, /*is_on_disk=*/false,
             session.has_state_dir || may_be_alive, step);
    }
    if (outgoing.dropping == nullptr) continue;
    if (may_be_alive && outgoing.dropping->user_ids.contains(member_id)) {
      outgoing.dropping->silent_nodes.insert(session.member.name());
    }
    Settle(*outgoing.dropping, session, session.has_state_dir || may_be_alive, step);
  }
  readers_.RemoveAllOf(member_id);
  const CommittedVersions::Loss loss = {
      member_id, absl::StrFormat("node %s was lost: %s", Quote(session.member.name()), cause),
      session.has_state_dir, may_be_alive};
  users_.OnMemberLost(member_id, may_be_alive ? last_serial_ : 0, [&](const ModelName& name) {
    const auto model = models_.find(name);
    const bool is_known =
        model != models_.end() && model->second.versions.committed().newest() != nullptr;
    return is_known ? model->second.versions.committed().highest_label() : INT64_MAX;
  });
  for (auto next = models_.begin(); next != models_.end();) {
    auto& [name, model] = *next++;
    model.versions.OnMemberLost(loss, step.now);
    Review(name, step);
  }
  Flush(step);
}

Catalog::Model& Catalog::ModelOf(const ModelName& name) {
  if (const auto known = models_.find(name); known != models_.end()) return known->second;
  const auto tell = [this, name](MemberId member_id, v1::CatalogUpdate update) {
    Outgoing outgoing = {std::move(update)};
    if (const v1::Manifest& told = outgoing.update.committed(); IsBrief(told)) {
      outgoing.whole_manifest =
          models_.at(name).versions.committed().Get(IdOf(told))->shared_first_manifest();
    }
    Tell(member_id, std::move(outgoing));
  };
  Model& model =
      models_.try_emplace(name, ModelVersions(name, options_.member_id, tell)).first->second;
  model.versions.SetMarks(marks_.Of(name), {});
  return model;
}

// Starts the checks that are due, answers the requests that can be, and sets the model's alarm.
void Catalog::Review(ModelName name, Step step) {
  Model& model = ModelOf(name);
  for (const v1::Manifest& complete : model.versions.TakeUnchecked()) hooks_.check(name, complete);
  alarms_.erase({model.alarm, name});
  model.alarm = model.versions.Tick(step.now);
  const uint64_t revision = model.versions.revision();
  if (std::exchange(model.reviewed_revision, revision) != revision ||
      step.now >= model.lookups_due) {
    model.lookups_due = kNever;
    model.lookups.remove_if([&](Lookup& lookup) { return Answer(name, lookup, model, step); });
  }
  model.alarm = std::min(model.alarm, model.lookups_due);
  model.watches.remove_if([&](Watch& watch) { return Answer(name, watch, model, step); });
  if (model.lookups.empty() && model.watches.empty() && model.versions.is_blank()) {
    models_.erase(name);
  } else if (model.alarm != kNever) {
    alarms_.emplace(model.alarm, name);
  }
  Flush(step);
}

bool Catalog::Answer(const ModelName& name, Lookup& lookup, Model& model, Step step) {
  const Instant now = step.now;
  ModelVersions::Finding finding = model.versions.Find(lookup.request, drops_);
  // Wait for missing holders: a job that resumed from an older version would silently lose steps.
  const bool is_premature = now < settled_at_ || (finding.newer_may_return && now < rebuilt_at_);
  // Until the daemons have reported the current run, the match may be a stale run's same label.
  if (is_premature && finding.found && WaitsForLabel(lookup.request.selector())) {
    finding.found.reset();
  }
  const bool may_come = finding.is_worth_waiting || now < rebuilt_at_;
  const bool may_improve = (finding.found ? is_premature : may_come) && now < lookup.waits_until;
  if ((finding.is_imminent || may_improve) && now < lookup.held_until) {
    for (const Instant time : {lookup.held_until, lookup.waits_until, settled_at_, rebuilt_at_}) {
      if (time > now) model.lookups_due = std::min(model.lookups_due, time);
    }
    return false;
  }
  v1::WeightsResponse answer;
  const bool asks_again =
      may_improve || (finding.is_imminent && !finding.found && now < lookup.waits_until);
  if (!asks_again && finding.found) {
    const v1::Member& asker = lookup.request.asker();
    SessionOf(asker, step);
    users_.Add(name, asker);
    const CommittedVersion* const version =
        model.versions.committed().Get(IdOf(finding.found->manifest()));
    const Users::Memory memory = users_.MemoryOf(
        name, IdOf(asker), *finding.found,
        [&](MemberId id) { return version != nullptr && version->NamesHolder(id); });
    if (memory == Users::Memory::kSoon && now < lookup.held_until) {
      model.lookups_due = std::min(model.lookups_due, lookup.held_until);
      return false;
    }
    finding.found->mutable_manifest()->set_needs_coordinator(memory == Users::Memory::kWillNot);
    if (memory != Users::Memory::kSoon) *answer.mutable_found() = *std::move(finding.found);
  } else if (!asks_again) {
    const absl::Status otherwise = finding.explain();
    const std::optional<std::string> unheard =
        absl::IsNotFound(otherwise) ? UnheardHolderOf(name) : std::nullopt;
    *answer.mutable_refusal() = ToProto(unheard ? UnheardHolderError(name, *unheard) : otherwise);
  }
  step.after.Reply(std::move(lookup.reply), std::move(answer));
  return true;
}

std::optional<std::string> Catalog::UnheardHolderOf(const ModelName& name) const {
  if (NewestOf(name) != nullptr) return std::nullopt;
  for (const v1::ModelUser& user : users_.Of(name)) {
    if (user.has_files_since() != 0) return user.name();
  }
  return std::nullopt;
}

Instant Catalog::next_tick() const {
  return std::min(alarms_.empty() ? kNever : alarms_.begin()->first,
                  held_until_settled_.empty() ? kNever : settled_at_);
}

void Catalog::Tick(Step step) {
  if (step.now >= settled_at_) {
    for (auto& [request, reply] : std::exchange(held_until_settled_, {})) {
      Serve(request, std::move(reply), step);
    }
  }
  while (!alarms_.empty() && alarms_.begin()->first <= step.now) {
    Review(alarms_.begin()->second, step);
  }
}

bool Catalog::has_undelivered() const {
  return std::ranges::any_of(sessions_,
                             [](const auto& entry) { return !entry.second.outbox.empty(); });
}

const CommittedVersion* Catalog::NewestOf(const ModelName& name) const {
  const auto model = models_.find(name);
  return model == models_.end() ? nullptr : model->second.versions.committed().newest();
}

void Catalog::Describe(google::protobuf::RepeatedPtrField<v1::ModelStatus>& models) const {
  for (const auto& [name, model] : models_) {
    const CommittedVersions& committed = model.versions.committed();
    if (committed.newest() == nullptr) continue;
    const v1::VersionInfo newest = committed.newest()->Describe();
    v1::ModelStatus& status = *models.Add();
    status.set_namespace_(name.name_space);
    status.set_name(name.model);
    status.set_version(newest.version());
    status.set_serial(newest.serial());
    status.set_size_bytes(newest.size_bytes());
    status.set_unavailable_reason(newest.unavailable_reason());
    status.set_on_disk(newest.on_disk());
    status.set_version_count(static_cast<int>(committed.versions().size()));
  }
}

void Catalog::Stop(Step step) {
  is_stopped_ = true;
  const auto fail = [&](WeightsReply& reply) {
    if (reply) step.after.Reply(std::exchange(reply, nullptr), StoppedError());
  };
  for (auto& [request, reply] : std::exchange(held_until_settled_, {})) fail(reply);
  for (auto& [name, model] : models_) {
    for (Lookup& lookup : std::exchange(model.lookups, {})) fail(lookup.reply);
    for (Watch& watch : std::exchange(model.watches, {})) fail(watch.reply);
  }
  for (auto& [member_id, session] : std::exchange(sessions_, {})) {
    for (Outgoing& outgoing : session.outbox) {
      if (outgoing.dropping != nullptr) fail(outgoing.dropping->reply);
      if (outgoing.marking != nullptr) fail(outgoing.marking->reply);
      for (auto& [reply, response] : outgoing.held_replies) fail(reply);
    }
  }
}

}  // namespace ferry::server
