#include "server/cluster/directory.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "core/limits.h"
#include "core/os/secret.h"
#include "core/text.h"
#include "core/wire.h"
#include "server/cluster/fan_out.h"
#include "server/cluster/group_errors.h"

namespace ferry::server {
namespace {

// Bounds `fenced_`: a daemon that never comes back never releases its slots.
constexpr size_t kMostFencedSlots = size_t{4} * kMaxRanks;

absl::Status StoppedError() { return absl::UnavailableError("the coordinator is shutting down"); }
absl::Status WithdrawnError() { return absl::CancelledError("the claim was withdrawn"); }
absl::Status BrokenUpError() {
  return absl::AbortedError("a rank left while the group was forming");
}

template <typename Message>
std::pair<std::string, std::string> NameIn(const Message& message) {
  return {message.namespace_(), message.group()};
}

template <typename Message>
RankSlotId SlotOf(const Message& message) {
  return RankSlotId{message.seat_id()};
}

std::string GroupOf(const v1::PeerRequest::ClaimSeat& claim) {
  return DescribeGroup(claim.namespace_(), claim.group());
}

absl::Status TakenError(const v1::PeerRequest::ClaimSeat& claim) {
  return absl::AlreadyExistsError(absl::StrFormat(
      "rank %d of %s is taken; close that group first, or use another name or namespace",
      claim.rank(), GroupOf(claim)));
}

absl::Status LeftOutError(const v1::PeerRequest::ClaimSeat& claim) {
  return PeerLostError(
      absl::StrFormat("%s goes on without this rank %d, which was late or out of reach; close the "
                      "group, and restart from what the others have published",
                      GroupOf(claim), claim.rank()),
      {claim.rank()});
}

}  // namespace

void Directory::ClaimSlot(const Request& request, PeerReply reply) {
  if (absl::Status valid = CheckClaim(request); !valid.ok()) return reply(valid);
  Deferred after;
  const MutexLock lock(mutex_);
  const ClaimId id{request.claim_id()};
  if (stopped_) return after.Reply(std::move(reply), StoppedError());
  if (withdrawn_.contains(id)) return after.Reply(std::move(reply), WithdrawnError());
  Settle(id, absl::CancelledError("the claim was repeated"), after);

  const Name name = NameIn(request);
  Entry& entry = entries_[name];
  std::optional<int> former_rank;
  if (entry.last) {
    // A retried claim gets the same epoch again, since the first answer may have been lost.
    if (entry.last->roster.is_running() && entry.last->claim_ids.contains(id)) {
      return after.Reply(std::move(reply), entry.last->Answer());
    }
    former_rank = entry.last->roster.RankOf(SlotOf(request));
    if (former_rank) entry.last->roster.End();
    entry.last->NoteSuccessor(request.member());
  }
  const int rank =
      request.kind() == Request::KIND_SHRINK ? former_rank.value_or(0) : request.rank();
  absl::Status admitted = CheckStanding(entry, request);
  if (admitted.ok()) admitted = CheckVacancy(entry, request, rank, after);
  if (admitted.ok()) {
    entry.LineOf(request)[rank] = id;
    claims_[id] = {request, rank, std::move(reply),
                   After(*FromProto(request.timeout()), [this, id] { Expire(id); })};
  } else {
    after.Reply(std::move(reply), admitted);
  }
  Review(name, after);
}

// Checks the claim against the group's last epoch. This fences the slots of older epochs.
absl::Status Directory::CheckStanding(const Entry& entry, const Request& request) const {
  const bool joins = request.kind() == Request::KIND_JOIN;
  const auto unknown = [&] {
    return absl::UnavailableError("the coordinator has yet to hear who is in " + GroupOf(request));
  };
  if (!joins && fenced_.contains(SlotOf(request))) return LeftOutError(request);
  if (!entry.last) return joins ? absl::OkStatus() : unknown();
  const Roster& roster = entry.last->roster;
  const std::optional<int> rank = roster.RankOf(SlotOf(request));
  if (!joins) {
    const bool shrinks = request.kind() == Request::KIND_SHRINK;
    return rank && (!shrinks || roster.survivors().contains(*rank)) ? absl::OkStatus()
                                                                    : LeftOutError(request);
  }
  if (roster.is_running()) return TakenError(request);
  const bool displaces = roster.survivors().contains(request.rank()) ||
                         (!roster.survivors().empty() && request.size() != roster.size());
  if (rank || !displaces) return absl::OkStatus();
  if (!entry.last->unheard.empty()) return unknown();
  // Naming the rank makes the claimant retry for longer, since the holder may be about to close.
  return WithRanksAtFault(TakenError(request), {request.rank()});
}

absl::Status Directory::CheckVacancy(Entry& entry, const Request& request, int rank,
                                     Deferred& after) {
  const Line& line = entry.LineOf(request);
  if (line.contains(rank)) return TakenError(request);
  if (line.empty() || request.kind() == Request::KIND_SHRINK) return absl::OkStatus();
  const int size = claims_.at(line.begin()->second).request.size();
  if (size == request.size()) return absl::OkStatus();

  std::vector<int> ranks;
  for (const auto& [other, id] : line) ranks.push_back(other);
  absl::Status mismatch = MismatchError(
      absl::StrFormat("ranks disagree on the size of %s: %s gave %d; rank %d gave %d",
                      GroupOf(request), FormatRanks(ranks), size, rank, request.size()),
      {rank});
  SettleAll(line, mismatch, after);
  return mismatch;
}

void Directory::Settle(ClaimId claim_id, absl::StatusOr<v1::PeerResponse> answer, Deferred& after) {
  const auto settled = claims_.extract(claim_id);
  if (!settled) return;
  Claim& claim = settled.mapped();
  entries_.at(NameIn(claim.request)).LineOf(claim.request).erase(claim.rank);
  loop_.Cancel(claim.deadline);
  after.Reply(std::move(claim.reply), std::move(answer));
}

void Directory::SettleAll(Line line, const absl::Status& error, Deferred& after) {
  for (const auto& [rank, id] : line) Settle(id, error, after);
}

void Directory::Formed::NoteSuccessor(const v1::Member& member) {
  if (unheard.empty()) return;
  for (const v1::Epoch::Node& node : roster.epoch().nodes()) {
    const v1::Member& old = node.member();
    if (old.address() == member.address() && IdOf(old) != IdOf(member) &&
        unheard.erase(IdOf(old)) > 0) {
      roster.OnMemberLost(IdOf(old));
    }
  }
}

v1::PeerResponse Directory::Formed::Answer() const {
  v1::PeerResponse answer;
  *answer.mutable_epoch() = roster.epoch();
  return answer;
}

// Forms the next epoch once every rank has claimed. Erases a group with no epoch and no claims.
// A shrink also waits for unheard members, which may have formed a newer epoch before the restart.
void Directory::Review(Name name, Deferred& after) {
  Entry& entry = entries_.at(name);
  if (!entry.joining.empty() &&
      std::ssize(entry.joining) == claims_.at(entry.joining.begin()->second).request.size()) {
    Form(name, entry.joining, after);
  } else if (!entry.shrinking.empty() && entry.last->unheard.empty() &&
             entry.shrinking.size() == entry.last->roster.survivors().size()) {
    Form(name, entry.shrinking, after);
  } else if (entry.last && entry.last->roster.is_deserted()) {
    Replace(name, std::nullopt, after);
  }
  if (!entry.last && entry.joining.empty()) entries_.erase(name);
}

void Directory::Form(const Name& name, Line line, Deferred& after) {
  const std::optional<Formed>& last = entries_.at(name).last;
  v1::Epoch epoch;
  epoch.set_id(RandomId());
  epoch.set_namespace_(name.first);
  epoch.set_group(name.second);
  // Wall-clock time, so that the serial exceeds any issued before a coordinator restart.
  epoch.set_serial(std::max<uint64_t>(absl::ToUnixMicros(absl::Now()),
                                      last ? last->roster.epoch().serial() + 1 : 0));
  std::map<MemberId, v1::Epoch::Node*> nodes;
  std::set<ClaimId> claim_ids;
  for (int rank = 0; const auto& [place, id] : line) {
    const Request& request = claims_.at(id).request;
    v1::Epoch::Node*& node = nodes[IdOf(request.member())];
    if (node == nullptr) *(node = epoch.add_nodes())->mutable_member() = request.member();
    node->add_ranks(rank++);
    node->add_seat_ids(request.seat_id());
    node->add_claim_ids(Raw(id));
    claim_ids.insert(id);
  }
  Formed formed = {Roster(std::move(epoch)), std::move(claim_ids)};
  for (int index = 0; const v1::Epoch::Node& node : formed.roster.epoch().nodes()) {
    v1::PeerResponse answer = HearsFromCoordinator(index++) ? formed.Answer() : v1::PeerResponse();
    for (const uint64_t id : node.claim_ids())
      Settle(ClaimId{id}, std::exchange(answer, {}), after);
  }
  Replace(name, std::move(formed), after);
}

void Directory::Replace(const Name& name, std::optional<Formed> formed, Deferred& after) {
  Entry& entry = entries_.at(name);
  if (entry.last) {
    FailMeeting(*entry.last, BrokenUpError(), after);
    name_of_epoch_.erase(entry.last->roster.epoch_id());
    for (const RankSlotId slot : entry.last->roster.HeldSlots()) {
      if (formed && !formed->roster.RankOf(slot)) fenced_.insert(slot);
    }
    while (fenced_.size() > kMostFencedSlots) fenced_.erase(fenced_.begin());
  }
  entry.last = std::move(formed);
  if (entry.last) name_of_epoch_[entry.last->roster.epoch_id()] = name;
  DismissStaleClaims(name, after);
  // Pending shrink claims are keyed by the old roster's ranks, so they must be sent again.
  SettleAll(entry.shrinking, absl::UnavailableError("the group has changed"), after);
}

void Directory::FailMeeting(Formed& formed, const absl::Status& error, Deferred& after) {
  for (auto& [node, reply] : std::exchange(formed.meeting, {}))
    after.Reply(std::move(reply), error);
  formed.complaint.clear();
}

void Directory::DismissStaleClaims(const Name& name, Deferred& after) {
  const Entry& entry = entries_.at(name);
  for (const Line& line : {entry.joining, entry.shrinking}) {  // Copies.
    for (const auto& [rank, id] : line) {
      const absl::Status standing = CheckStanding(entry, claims_.at(id).request);
      if (!standing.ok()) Settle(id, standing, after);
    }
  }
}

EventLoop::Timer Directory::After(absl::Duration delay, absl::AnyInvocable<void()> work) {
  return loop_.After(delay, [weak = weak_from_this(), work = std::move(work)]() mutable {
    if (const std::shared_ptr<Directory> alive = weak.lock()) work();
  });
}

void Directory::Expire(ClaimId claim_id) {
  Deferred after;
  const MutexLock lock(mutex_);
  const auto claim = claims_.find(claim_id);
  if (claim == claims_.end()) return;
  const Request request = claim->second.request;
  Entry& entry = entries_.at(NameIn(request));
  const Line& line = entry.LineOf(request);
  std::vector<int> missing;
  const bool shrinks = request.kind() == Request::KIND_SHRINK;
  if (shrinks) {
    const std::set<int>& survivors = entry.last->roster.survivors();
    missing.assign(survivors.begin(), survivors.end());
  } else {
    for (int rank = 0; rank < request.size(); ++rank) missing.push_back(rank);
  }
  std::erase_if(missing, [&](int rank) { return line.contains(rank); });
  if (shrinks) entry.last->roster.LeaveOut(missing);
  const char* const finding =
      shrinks
          ? "did not call shrink in time; call it again to go on without them"
          : "did not join in time; check their logs, and that their daemons are in this cluster";
  // Fail all claims at once. Otherwise the later ones would blame ranks that had timed out first.
  SettleAll(
      line,
      TimeoutError(absl::StrFormat("%s of %s %s", FormatRanks(missing), GroupOf(request), finding),
                   missing),
      after);
  Review(NameIn(request), after);
}

void Directory::Withdraw(const v1::PeerRequest::Withdraw& request) {
  Deferred after;
  const MutexLock lock(mutex_);
  const ClaimId claim_id{request.claim_id()};
  if (claim_id != ClaimId{} && withdrawn_.insert(claim_id).second) {
    After(absl::Minutes(1), [this, claim_id] {
      const MutexLock relock(mutex_);
      withdrawn_.erase(claim_id);
    });
  }
  fenced_.erase(SlotOf(request));
  const auto entry = entries_.find(NameIn(request));
  if (entry == entries_.end()) return;
  Settle(claim_id, WithdrawnError(), after);
  if (std::optional<Formed>& last = entry->second.last) {
    last->roster.Release(SlotOf(request));
    // If the answer to this claim was lost, its node never started the epoch, and will not end it.
    if (claim_id != ClaimId{} && last->claim_ids.contains(claim_id)) last->roster.End();
    DismissStaleClaims(entry->first, after);
  }
  Review(entry->first, after);
}

void Directory::Meet(const v1::PeerRequest::Meet& request, PeerReply reply) {
  Deferred after;
  const MutexLock lock(mutex_);
  const auto name = name_of_epoch_.find(EpochId{request.epoch_id()});
  if (name == name_of_epoch_.end() || !entries_.at(name->second).last->roster.is_running()) {
    return after.Reply(std::move(reply), BrokenUpError());
  }
  Formed& formed = *entries_.at(name->second).last;
  const int node_count = formed.roster.epoch().nodes_size();
  if (request.node() < 0 || request.node() >= node_count ||
      formed.meeting.contains(request.node())) {
    return after.Reply(std::move(reply),
                       InvalidArgument("node %d is not expected at the meeting", request.node()));
  }
  formed.meeting[request.node()] = std::move(reply);
  if (formed.complaint.empty()) formed.complaint = Printable(request.complaint(), 400);
  if (std::ssize(formed.meeting) < node_count) return;
  v1::PeerResponse response;
  response.set_complaint(std::exchange(formed.complaint, {}));
  for (auto& [node, waiting] : std::exchange(formed.meeting, {}))
    after.Reply(std::move(waiting), response);
}

void Directory::Retire(const v1::PeerRequest::RetireEpoch& request) {
  Deferred after;
  const MutexLock lock(mutex_);
  const auto found = name_of_epoch_.find(EpochId{request.epoch_id()});
  if (found == name_of_epoch_.end()) return;
  const Name name = found->second;
  Formed& formed = *entries_.at(name).last;
  formed.roster.End();
  formed.roster.Blame(MemberId{request.member_id()}, request.silent_ranks());
  absl::Status error = FromProto(request.error());
  error.Update(BrokenUpError());
  FailMeeting(formed, error, after);
  DismissStaleClaims(name, after);
  Review(name, after);
}

void Directory::Restore(const v1::PeerRequest::RestoreEpoch& request,
                        const v1::Member& coordinator) {
  Deferred after;
  const MutexLock lock(mutex_);
  const v1::Epoch& epoch = request.epoch();
  const EpochId epoch_id{epoch.id()};
  const Name name = NameIn(epoch);
  if (stopped_) return;
  std::set<RankSlotId> held;
  for (const uint64_t id : request.held_seat_ids()) {
    if (fenced_.contains(RankSlotId{id})) return;
    held.insert(RankSlotId{id});
  }
  std::optional<Formed>& last = entries_[name].last;
  if (!name_of_epoch_.contains(epoch_id) &&
      (!last || last->roster.epoch().serial() < epoch.serial())) {
    Formed formed = {Roster(epoch)};
    for (const v1::Epoch::Node& node : epoch.nodes()) formed.unheard.insert(IdOf(node.member()));
    formed.NoteSuccessor(coordinator);
    if (predecessor_id_ != IdOf(coordinator) && formed.unheard.erase(predecessor_id_) > 0) {
      formed.roster.OnMemberLost(predecessor_id_);
    }
    for (const auto& [rank, id] : entries_[name].joining) {
      if (formed.roster.RankOf(SlotOf(claims_.at(id).request))) formed.roster.End();
    }
    Replace(name, std::move(formed), after);
    After(peer_timeout_, [this, epoch_id] { GiveUpOnUnheard(epoch_id); });
  }
  if (last && last->roster.epoch_id() == epoch_id) {
    last->unheard.erase(MemberId{request.member_id()});
    last->roster.OnMemberBack(MemberId{request.member_id()}, held);
    DismissStaleClaims(name, after);
  }
  Review(name, after);
}

void Directory::GiveUpOnUnheard(EpochId epoch_id) {
  Deferred after;
  const MutexLock lock(mutex_);
  const auto found = name_of_epoch_.find(epoch_id);
  if (found == name_of_epoch_.end()) return;
  const Name name = found->second;
  Formed& formed = *entries_.at(name).last;
  for (const MemberId id : std::exchange(formed.unheard, {})) formed.roster.OnMemberLost(id);
  DismissStaleClaims(name, after);
  Review(name, after);
}

void Directory::Forget(MemberId member_id, const std::string& cause) {
  Deferred after;
  const MutexLock lock(mutex_);
  for (auto next = claims_.begin(); next != claims_.end();) {
    const auto claim = next++;
    if (IdOf(claim->second.request.member()) != member_id) continue;
    Settle(claim->first, absl::UnavailableError("the coordinator lost this node: " + cause), after);
  }
  for (auto next = entries_.begin(); next != entries_.end();) {
    auto& [name, entry] = *next++;
    if (entry.last) {
      const v1::Epoch& epoch = entry.last->roster.epoch();
      for (const v1::Epoch::Node& node : epoch.nodes()) {
        if (IdOf(node.member()) != member_id) continue;
        FailMeeting(*entry.last, NodeLostError(epoch, node, cause), after);
        entry.last->roster.OnMemberLost(member_id);
        DismissStaleClaims(name, after);
      }
    }
    Review(name, after);
  }
}

int64_t Directory::size() {
  const MutexLock lock(mutex_);
  return std::ssize(entries_);
}

void Directory::Stop() {
  Deferred after;
  const MutexLock lock(mutex_);
  stopped_ = true;
  while (!claims_.empty()) Settle(claims_.begin()->first, StoppedError(), after);
  for (auto& [name, entry] : entries_) {
    if (entry.last) FailMeeting(*entry.last, StoppedError(), after);
  }
  entries_.clear();
  name_of_epoch_.clear();
}

}  // namespace ferry::server
