#include "server/cluster/election.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "core/limits.h"
#include "core/os/secret.h"
#include "core/text.h"
#include "core/wire.h"
#include "server/runtime/log.h"
#include "server/runtime/stored_json.h"
#include "server/runtime/waiting.h"

namespace ferry::server {
namespace {

constexpr absl::Duration kPauseWhileLeading = absl::Milliseconds(200);
constexpr absl::Duration kPauseWhileFollowing = absl::Milliseconds(100);
// A member with a leader reads etcd only for its status, and to keep its login alive.
constexpr absl::Duration kShortestReadingPause = absl::Seconds(1);
// After resigning, so that a stranded daemon wins.
constexpr std::chrono::seconds kAbstention(2);

int64_t NewLeaseId() { return static_cast<int64_t>(RandomId() >> 1 | 1); }

std::string StrandedFolder(const v1::Term& term) {
  return absl::StrCat("stranded/", term.number(), "/");
}

bool IsSame(const v1::Term& a, const v1::Term& b) {
  return a.number() == b.number() && a.lease_id() == b.lease_id();
}

absl::Status CheckTerm(const v1::Term& term) {
  if (term.number() == 0 || term.number() > INT64_MAX ||
      term.leader_name().size() > kMaxNameBytes) {
    return InvalidArgument("the term is malformed");
  }
  return HostPort::Parse(term.leader_address()).status();
}

}  // namespace

std::string PrintTerm(const v1::Term& term) { return ToJson(term).value_or(""); }

absl::StatusOr<v1::Term> ParseTerm(const std::string& text) {
  v1::Term term;
  if (ParseStoredJson(text, term) && CheckTerm(term).ok()) {
    return term;
  }
  return absl::FailedPreconditionError(
      "no ferryd wrote the cluster's key 'leader'; remove that key, or give another cluster name");
}

Election::Election(v1::Member self, absl::Duration peer_timeout, Etcd& etcd, CoordinatorLink& link,
                   Hooks hooks)
    : self_(std::move(self)),
      peer_timeout_(peer_timeout),
      etcd_(etcd),
      link_(link),
      hooks_(std::move(hooks)) {}

void Election::Run(const std::stop_token& stop) {
  const auto reading_pause =
      absl::ToChronoNanoseconds(std::max(peer_timeout_ / 2, kShortestReadingPause));
  Clock::time_point next_read;
  do {
    const Clock::time_point began = Clock::now();
    if (coordinator_ != nullptr) {
      const absl::Status renewed = Renew(began);
      NoteOutcome(renewed);
      if (renewed.ok() || coordinator_ == nullptr) continue;
      coordinator_->UpdateMandate([&](Mandate& mandate) { mandate.OnRenewalFailed(began); });
      coordinator_->InviteLostMembers();
    } else if (began >= next_read || link_.HasLostCoordinator()) {
      next_read = began + reading_pause;
      NoteOutcome(Observe());
    }
  } while (Pause(coordinator_ != nullptr ? kPauseWhileLeading : kPauseWhileFollowing, stop).ok());
  if (coordinator_ != nullptr) Resign("the daemon is shutting down");
}

absl::Status Election::Observe() {
  const absl::StatusOr<Etcd::Entry> record = etcd_.Get(kLeaderKey);
  MutexLock lock(mutex_);
  const std::optional<v1::Term> invitation = std::exchange(invitation_, std::nullopt);
  lock.unlock();
  const std::optional<v1::Term> followed = link_.term();
  v1::Term last;
  if (!record.ok()) {
    if (!invitation || invitation->number() < highest_term_) return record.status();
    last = *invitation;
  } else if (record->revision != 0) {
    FERRY_ASSIGN_OR_RETURN(last, ParseTerm(record->value));
  }
  highest_term_ = std::max(highest_term_, last.number());
  const bool has_leader = last.number() != 0 && last.leader_id() != self_.id();
  if (has_leader && !(followed && IsSame(*followed, last))) {
    link_.Follow(last);
    return record.status();
  }
  if (!record.ok() || !link_.HasLostCoordinator()) return record.status();
  if (last.number() != 0) {
    FERRY_ASSIGN_OR_RETURN(const bool has_lapsed, etcd_.HasLapsed(last.lease_id()));
    if (!has_lapsed) return has_leader ? ReportStranded(*record, last) : absl::OkStatus();
  }
  if (Clock::now() < abstains_until_) return absl::OkStatus();
  return link_.CampaignIfLost([&] { return Campaign(*record, last); });
}

// `record` was read before the lease was seen to lapse. A leader that returns after a lapse writes
// the key again, so either that write or this one fails.
absl::Status Election::Campaign(const Etcd::Entry& record, const v1::Term& last) {
  v1::Term term;
  term.set_number(highest_term_ + 1);
  term.set_leader_id(self_.id());
  term.set_leader_name(self_.name());
  term.set_leader_address(self_.address());
  term.set_lease_id(NewLeaseId());
  term.set_peer_timeout_ms(
      absl::ToInt64Milliseconds(absl::Ceil(peer_timeout_, absl::Milliseconds(1))));
  term.set_cluster(etcd_.address().cluster);
  const Clock::time_point began = Clock::now();
  FERRY_RETURN_IF_ERROR(etcd_.Grant(term.lease_id()));
  FERRY_ASSIGN_OR_RETURN(const bool has_won, etcd_.Write({kLeaderKey, record.revision},
                                                         {{kLeaderKey, PrintTerm(term)}}));
  if (!has_won) return absl::OkStatus();
  Log(Severity::kInfo, absl::StrCat("elected as the coordinator for term ", term.number()),
      {{"event", "elected"}});
  highest_term_ = term.number();
  elected_at_ = began;
  renewed_until_ = began + kRenewalPeriod;
  coordinator_ = hooks_.lead(term, last);
  coordinator_->UpdateMandate(
      [&](Mandate& mandate) { mandate.OnRenewed(began, renewed_until_, /*has_stranded=*/false); });
  return absl::OkStatus();
}

// The key lasts for as long as this daemon keeps coming here.
absl::Status Election::ReportStranded(const Etcd::Entry& record, const v1::Term& term) {
  if (stranded_term_ == term.number()) {
    FERRY_ASSIGN_OR_RETURN(const bool stands, etcd_.Renew(stranded_lease_id_));
    if (stands) return absl::OkStatus();
  }
  FERRY_RETURN_IF_ERROR(etcd_.Grant(stranded_lease_id_ = NewLeaseId()));
  const std::string key = absl::StrCat(StrandedFolder(term), self_.id());
  stranded_term_ = 0;
  FERRY_ASSIGN_OR_RETURN(
      const bool is_written,
      etcd_.Write({kLeaderKey, record.value}, {{key, self_.name(), stranded_lease_id_}}));
  if (is_written) stranded_term_ = term.number();
  return absl::OkStatus();
}

absl::Status Election::Renew(Clock::time_point began) {
  const v1::Term term = coordinator_->term();
  FERRY_ASSIGN_OR_RETURN(const bool has_lease, etcd_.Renew(term.lease_id()));
  const bool may_have_lapsed = !has_lease || Clock::now() >= renewed_until_;
  FERRY_ASSIGN_OR_RETURN(const Etcd::Entry record, etcd_.Get(kLeaderKey));
  if (record.value != PrintTerm(term)) {
    StepDown(record.revision == 0 ? "etcd has lost its keys" : "another daemon has been elected");
    return Observe();
  }
  if (!has_lease) FERRY_RETURN_IF_ERROR(etcd_.Grant(term.lease_id()));
  if (may_have_lapsed) {
    FERRY_ASSIGN_OR_RETURN(const bool is_still_leader, etcd_.Write({kLeaderKey, record.revision},
                                                                   {{kLeaderKey, record.value}}));
    if (!is_still_leader) return absl::OkStatus();
  }
  FERRY_ASSIGN_OR_RETURN(const int64_t stranded_count, etcd_.Count(StrandedFolder(term)));
  // Not in the term's first moments, or daemons that all miss each other would elect without end.
  if (stranded_count > coordinator_->member_count() &&
      began > elected_at_ + absl::ToChronoNanoseconds(peer_timeout_)) {
    Resign(absl::StrCat(stranded_count, " daemons cannot reach this one"));
    abstains_until_ = Clock::now() + kAbstention;
    return absl::OkStatus();
  }
  renewed_until_ = began + kRenewalPeriod;
  coordinator_->UpdateMandate(
      [&](Mandate& mandate) { mandate.OnRenewed(began, renewed_until_, stranded_count > 0); });
  return absl::OkStatus();
}

void Election::StepDown(const std::string& why) {
  const std::string text =
      absl::StrFormat("term %d has ended, since %s", coordinator_->term().number(), why);
  Log(Severity::kInfo, text, {{"event", "stepped_down"}});
  coordinator_ = nullptr;
  hooks_.step_down(absl::UnavailableError(text));
}

void Election::Resign(const std::string& why) {
  const int64_t lease_id = coordinator_->term().lease_id();
  StepDown(why);
  // Only a shortcut: the lease lapses by itself.
  if (etcd_outcome().ok()) etcd_.Revoke(lease_id).IgnoreError();
}

void Election::NoteOutcome(const absl::Status& outcome) {
  const absl::Status named = Annotate(outcome, "etcd");
  MutexLock lock(mutex_);
  const bool is_news = std::exchange(etcd_outcome_, named).code() != named.code();
  lock.unlock();
  if (is_news && outcome.ok()) Log(Severity::kInfo, "etcd answers again", {{"event", "etcd_back"}});
  if (outcome.ok()) return;
  if (is_news) Log(Severity::kWarning, named.message(), {{"event", "etcd_failed"}});
  hooks_.on_error(named);
}

void Election::OnInvited(const v1::Term& term) {
  const MutexLock lock(mutex_);
  if (term.cluster() == etcd_.address().cluster && CheckTerm(term).ok()) invitation_ = term;
}

absl::Status Election::etcd_outcome() {
  const MutexLock lock(mutex_);
  return etcd_outcome_;
}

}  // namespace ferry::server
