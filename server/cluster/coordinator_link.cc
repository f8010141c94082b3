#include "server/cluster/coordinator_link.h"

#include "absl/strings/str_cat.h"
#include "server/runtime/log.h"

namespace ferry::server {
namespace {

constexpr absl::Duration kRejoinDelay = absl::Milliseconds(100);
// A missed heartbeat may mean that this daemon was frozen, so the coordinator gets this long more.
constexpr std::chrono::milliseconds kLastChance(500);

}  // namespace

CoordinatorLink::CoordinatorLink(const v1::Member& self, const v1::PeerRequest::Origin& origin,
                                 absl::Duration peer_timeout, PeerControl& peers, EventLoop& loop,
                                 Hooks hooks)
    : self_(self),
      origin_(origin),
      peer_timeout_(peer_timeout),
      peers_(peers),
      loop_(loop),
      hooks_(std::move(hooks)) {}

void CoordinatorLink::Follow(const v1::Term& term) {
  Deferred after;
  const MutexLock lock(mutex_);
  Switch(term, absl::UnavailableError("the coordinator has changed"), after);
  ScheduleJoin(absl::ZeroDuration());
}

void CoordinatorLink::Unfollow(const absl::Status& why) {
  Deferred after;
  const MutexLock lock(mutex_);
  Switch(std::nullopt, why, after);
}

void CoordinatorLink::Switch(std::optional<v1::Term> term, const absl::Status& outcome,
                             Deferred& after) {
  term_ = std::move(term);
  joined_ = outcome;
  has_logged_outcome_ = false;
  ++ticket_;
  has_term_ended_ = false;
  silent_from_.reset();
  heard_at_ = Clock::now();
  for (auto& [id, reply] : std::exchange(open_calls_, {})) after.Reply(std::move(reply), outcome);
}

std::optional<v1::Term> CoordinatorLink::term() {
  const MutexLock lock(mutex_);
  return term_;
}

absl::Status CoordinatorLink::join_outcome() {
  const MutexLock lock(mutex_);
  return joined_;
}

void CoordinatorLink::Ask(v1::PeerRequest request, absl::Duration timeout, PeerReply reply) {
  Deferred after;
  MutexLock lock(mutex_);
  if (!term_) return after.Reply(std::move(reply), joined_);
  request.set_term(term_->number());
  request.set_first_coordinator_id(Raw(first_coordinator_id_));
  *request.mutable_origin() = origin_;
  const std::string address = term_->leader_address();
  const uint64_t id = ++call_count_;
  open_calls_[id] = std::move(reply);
  lock.unlock();
  peers_.Call(address, std::move(request), timeout,
              [this, id, address](absl::StatusOr<v1::PeerResponse> response) {
                MutexLock relock(mutex_);
                const auto call = open_calls_.extract(id);
                relock.unlock();
                if (absl::IsUnavailable(response.status())) {
                  response = Annotate(response.status(), "the coordinator at " + address);
                }
                if (call) call.mapped()(std::move(response));
              });
}

void CoordinatorLink::ScheduleJoin(absl::Duration delay) {
  loop_.After(delay, [this, ticket = ++ticket_] { Join(ticket); });
}

void CoordinatorLink::Join(uint64_t ticket) {
  MutexLock lock(mutex_);
  if (ticket != ticket_) return;
  v1::PeerRequest request;
  *request.mutable_join()->mutable_member() = self_;
  const bool is_held = joined_.ok();
  if (is_held) request.mutable_join()->set_admission_id(admission_id_);
  join_began_ = Clock::now();
  lock.unlock();
  Ask(std::move(request), is_held ? kJoinHold + peer_timeout_ : peer_timeout_,
      [this, ticket](const absl::StatusOr<v1::PeerResponse>& response) {
        OnJoinAnswered(ticket, response);
      });
}

void CoordinatorLink::OnJoinAnswered(uint64_t ticket, absl::StatusOr<v1::PeerResponse> response) {
  Deferred after;
  const MutexLock lock(mutex_);
  if (ticket != ticket_ || !term_) return;
  const Clock::time_point now = Clock::now();
  const bool has_timed_out =
      !response.ok() && !joined_.ok() && absl::FromChrono(now - join_began_) > peer_timeout_ * 0.75;
  silent_from_ = has_timed_out ? std::optional(now) : std::nullopt;
  if (response.ok()) has_term_ended_ = response->has_term_ended();
  if (response.ok() && has_term_ended_) {
    response = absl::UnavailableError("the daemon at " + term_->leader_address() +
                                      " no longer coordinates");
  } else if (response.ok() && response->members().empty()) {
    response = absl::InternalError("the answer from " + term_->leader_address() +
                                   " names no coordinator; check that a ferryd listens there");
  }
  NoteOutcome(response.status());
  if (response.ok()) {
    heard_at_ = now;
    term_->set_peer_timeout_ms(response->peer_timeout_ms());
    term_->set_leader_id(response->members(0).id());
    if (first_coordinator_id_ == MemberId{}) first_coordinator_id_ = IdOf(response->members(0));
    const uint64_t admission_id = response->admission_id();
    if (std::exchange(admission_id_, admission_id) != admission_id && admission_id != 0) {
      after.Add(hooks_.on_admitted);
    }
    loop_.Cancel(heartbeat_due_);
    heartbeat_due_ = loop_.After(Patience(), [this] { CheckHeartbeat(); });
  }
  after.Reply(hooks_.on_tried, response.status());
  ScheduleJoin(response.ok() ? absl::ZeroDuration() : kRejoinDelay);
}

void CoordinatorLink::NoteOutcome(const absl::Status& outcome) {
  const bool is_news = std::exchange(joined_, outcome).code() != outcome.code();
  if (std::exchange(has_logged_outcome_, true) && !is_news) return;
  if (outcome.ok()) {
    return Log(Severity::kInfo, "joined the cluster at " + term_.value().leader_address(),
               {{"event", "joined"}});
  }
  Log(absl::IsUnavailable(outcome) ? Severity::kWarning : Severity::kError,
      absl::StrCat("not in the cluster yet: ", outcome.message()), {{"event", "join_failed"}});
}

void CoordinatorLink::CheckHeartbeat() {
  const MutexLock lock(mutex_);
  if (!term_ || !joined_.ok()) return;
  if (const absl::Duration left = Patience() - Silence(); left > absl::ZeroDuration()) {
    heartbeat_due_ = loop_.After(left, [this] { CheckHeartbeat(); });
    return;
  }
  NoteOutcome(SilenceError());
  silent_from_ = Clock::now() + kLastChance;
  ScheduleJoin(absl::ZeroDuration());
}

absl::Duration CoordinatorLink::Patience() const {
  const int64_t told_ms = term_.value().peer_timeout_ms();
  return told_ms > 0 ? absl::Milliseconds(told_ms) : peer_timeout_;
}

absl::Duration CoordinatorLink::Silence() const {
  return absl::FromChrono(Clock::now() - heard_at_);
}

absl::Status CoordinatorLink::SilenceError() const {
  return absl::UnavailableError(
      absl::StrFormat("the coordinator at %s: it did not answer within %s",
                      term_.value().leader_address(), absl::FormatDuration(Patience())));
}

absl::Status CoordinatorLink::CheckNotSilent() {
  const MutexLock lock(mutex_);
  const bool is_silent = silent_from_ && Clock::now() >= *silent_from_ && Silence() >= Patience();
  return is_silent ? SilenceError() : absl::OkStatus();
}

uint64_t CoordinatorLink::OnAsked(MemberId asker_id) {
  const MutexLock lock(mutex_);
  if (!term_ || Raw(asker_id) != term_->leader_id()) return 0;
  heard_at_ = Clock::now();
  return is_campaigning_ || IsLost() ? 0 : term_->number();
}

bool CoordinatorLink::IsLost() const {
  return !term_ || has_term_ended_ || Silence() >= Patience();
}

bool CoordinatorLink::HasLostCoordinator() {
  const MutexLock lock(mutex_);
  return IsLost();
}

absl::Status CoordinatorLink::CampaignIfLost(absl::FunctionRef<absl::Status()> campaign) {
  MutexLock lock(mutex_);
  if (!IsLost()) return absl::OkStatus();
  is_campaigning_ = true;
  lock.unlock();
  const absl::Status outcome = campaign();
  lock.lock();
  is_campaigning_ = false;
  return outcome;
}

}  // namespace ferry::server
