#include "server/cluster/cluster.h"

#include "core/os/secret.h"
#include "core/text.h"
#include "core/wire.h"
#include "server/cluster/election.h"

namespace ferry::server {
namespace {

constexpr absl::Duration kRetryDelay = absl::Milliseconds(100);

v1::Member NewMember(const std::string& name) {
  v1::Member member;
  member.set_id(RandomId());
  member.set_name(name);
  return member;
}

absl::Status ShuttingDownError() { return absl::UnavailableError("this daemon is shutting down"); }

}  // namespace

Cluster::Cluster(ClusterOptions options, PeerControl& peers, EventLoop& loop)
    : options_(std::move(options)),
      peers_(peers),
      loop_(loop),
      self_(NewMember(options_.node_name)),
      link_(self_, origin_, options_.peer_timeout, peers, loop,
            {std::bind_front(&Cluster::ReportFirstTry, this),
             std::bind_front(&Cluster::ReportAdmission, this)}),
      liveness_(
          IdOf(self_), options_.peer_timeout, peers, loop,
          {std::bind_front(&CoordinatorLink::OnAsked, &link_),
           [this](const v1::Member& member, uint64_t term, EventLoop::Clock::time_point asked) {
             const std::shared_ptr<Coordinator> own = coordinator();
             if (own == nullptr || own->term().number() != term) return;
             own->UpdateMandate(
                 [&](Mandate& mandate) { mandate.OnPromise(member.address(), asked); });
           }}) {}

Cluster::~Cluster() = default;

void Cluster::Join(Done first_try) {
  MutexLock lock(mutex_);
  first_try_ = std::move(first_try);
  if (options_.etcd != nullptr) {
    election_ =
        std::make_shared<Election>(self_, options_.peer_timeout, *options_.etcd, link_,
                                   Election::Hooks{std::bind_front(&Cluster::Lead, this),
                                                   std::bind_front(&Cluster::StepDown, this),
                                                   std::bind_front(&Cluster::OnEtcdError, this)});
    election_thread_ =
        std::jthread([election = election_](const std::stop_token& stop) { election->Run(stop); });
    return;
  }
  lock.unlock();
  v1::Term term;
  term.set_leader_address(options_.join);
  options_.join.empty() ? void(Lead(term, {})) : link_.Follow(term);
}

std::shared_ptr<Coordinator> Cluster::Lead(const v1::Term& term, const v1::Term& previous) {
  const auto own = std::make_shared<Coordinator>(
      Coordinator::Options{term, self_, origin_, options_.peer_timeout, previous}, peers_,
      liveness_, loop_);
  {
    const MutexLock lock(mutex_);
    if (stopped_ || coordinator_ != nullptr) return own;
    coordinator_ = own;
  }
  for (const TermCallback& callback : on_own_term_) callback(own);
  link_.Unfollow(absl::UnavailableError("the coordinator has changed"));
  ReportAdmission();
  ReportFirstTry(absl::OkStatus());
  return own;
}

void Cluster::StepDown(const absl::Status& why) {
  link_.Unfollow(why);
  MutexLock lock(mutex_);
  const std::shared_ptr<Coordinator> own = std::exchange(coordinator_, nullptr);
  lock.unlock();
  if (own == nullptr) return;
  own->Stop();
  for (const TermCallback& callback : on_own_term_) callback(nullptr);
}

void Cluster::OnEtcdError(const absl::Status& error) {
  // Callers retry only Unavailable, and whatever is wrong with etcd may yet be mended.
  if (!link_.term()) {
    link_.Unfollow(
        absl::UnavailableError(absl::StrCat("no coordinator is known: ", error.message())));
  }
  ReportFirstTry(error);
}

void Cluster::ReportAdmission() {
  for (const std::function<void()>& callback : on_admitted_) callback();
}

void Cluster::ReportFirstTry(const absl::Status& outcome) {
  MutexLock lock(mutex_);
  Done report = std::exchange(first_try_, nullptr);
  lock.unlock();
  if (report) report(outcome);
}

std::shared_ptr<Coordinator> Cluster::coordinator() {
  const MutexLock lock(mutex_);
  return coordinator_;
}

absl::Status Cluster::CheckTerm(uint64_t number) {
  if (options_.etcd == nullptr && number == 0) return absl::OkStatus();
  const std::shared_ptr<Coordinator> own = coordinator();
  const uint64_t current = (own ? own->term() : link_.term().value_or(v1::Term())).number();
  if (number == current) return own ? own->CheckMandate() : absl::OkStatus();
  return absl::UnavailableError(absl::StrFormat("node %s is in term %d, and not in %d",
                                                Quote(self_.name()), current, number));
}

void Cluster::Describe(v1::NodeStatus& status) {
  MutexLock lock(mutex_);
  const std::shared_ptr<Coordinator> own = coordinator_;
  const std::shared_ptr<Election> election = election_;
  lock.unlock();
  if (own != nullptr) status.set_directory_entry_count(own->directory_size());
  if (election == nullptr) return;
  v1::ElectionStatus& described = *status.mutable_election();
  described.set_etcd(options_.etcd->address().ToString());
  described.set_etcd_error(ToProto(election->etcd_outcome()).message());
  if (const std::optional<v1::Term> term = own ? own->term() : link_.term()) {
    described.set_term(term->number());
    described.mutable_leader()->set_id(term->leader_id());
    described.mutable_leader()->set_name(term->leader_name());
    described.mutable_leader()->set_address(term->leader_address());
  }
}

void Cluster::AskCoordinator(v1::PeerRequest request, absl::Duration timeout, PeerReply reply) {
  const std::shared_ptr<Coordinator> own = coordinator();
  if (own != nullptr) return own->Serve(request, std::move(reply));
  link_.Ask(std::move(request), timeout, std::move(reply));
}

void Cluster::TellCoordinator(v1::PeerRequest request) {
  if (options_.join.empty() && options_.etcd == nullptr) {
    return AskCoordinator(std::move(request), options_.peer_timeout, [](const auto&) {});
  }
  const MutexLock lock(mutex_);
  news_.push_back(std::move(request));
  if (news_.size() == 1) loop_.After(absl::ZeroDuration(), [this] { SendNews(); });
}

void Cluster::SendNews() {
  MutexLock lock(mutex_);
  v1::PeerRequest request = news_.front();
  lock.unlock();
  AskCoordinator(std::move(request), options_.peer_timeout,
                 [this](const absl::StatusOr<v1::PeerResponse>& response) {
                   const bool heard = !absl::IsUnavailable(response.status());
                   const MutexLock relock(mutex_);
                   if (heard) news_.pop_front();
                   if (news_.empty()) return;
                   loop_.After(heard ? absl::ZeroDuration() : kRetryDelay, [this] { SendNews(); });
                 });
}

void Cluster::Serve(const v1::PeerRequest& request, PeerReply reply) {
  if (request.has_watch()) return liveness_.Answer(request.watch(), std::move(reply));
  if (request.has_invite()) {
    if (const MutexLock lock(mutex_); election_ != nullptr) election_->OnInvited(request.invite());
    return reply(v1::PeerResponse());
  }
  // A daemon whose --join points at itself coordinates, so all daemons can share the same flags.
  if (options_.etcd == nullptr && IdOf(request.join().member()) == IdOf(self_)) Lead({}, {});
  const absl::StatusOr<std::shared_ptr<Coordinator>> own = CoordinatorFor(request);
  if (!own.ok() && request.has_join() && request.term() != 0) return reply(TermEndedResponse());
  own.ok() ? (*own)->Serve(request, std::move(reply)) : reply(own.status());
}

absl::StatusOr<std::shared_ptr<Coordinator>> Cluster::CoordinatorFor(
    const v1::PeerRequest& request) {
  const std::shared_ptr<Coordinator> own = coordinator();
  if (options_.etcd != nullptr && request.term() == 0) {
    return InvalidArgument("node %s elects its coordinator; join %s", Quote(self_.name()),
                           options_.etcd->address().ToString());
  }
  if (own != nullptr && own->term().number() == request.term()) {
    const MemberId first{request.first_coordinator_id()};
    if (first != MemberId{} && first != IdOf(self_)) own->NoteRestart();
    return own;
  }
  if (request.term() != 0) {
    return absl::UnavailableError(absl::StrCat("it does not coordinate term ", request.term()));
  }
  if (!link_.join_outcome().ok()) {
    return absl::UnavailableError("the daemon there has joined no cluster yet");
  }
  return InvalidArgument("node %s is not the coordinator; join %s", Quote(self_.name()),
                         options_.join);
}

void Cluster::Stop() {
  {
    const MutexLock lock(mutex_);
    stopped_ = true;
  }
  election_thread_ = {};
  StepDown(ShuttingDownError());
  liveness_.Stop();
}

}  // namespace ferry::server
