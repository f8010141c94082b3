#include "server/cluster/directory.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "core/limits.h"
#include "core/secret.h"
#include "core/text.h"
#include "core/wire.h"

namespace ferry::server {
namespace {

absl::Status StoppedError() { return absl::UnavailableError("the coordinator is shutting down"); }

std::string GroupOf(const v1::PeerRequest::ClaimSeat& claim) {
  return DescribeGroup(claim.namespace_(), claim.group());
}

}  // namespace

std::string DescribeGroup(absl::string_view name_space, absl::string_view name) {
  return absl::StrCat("group ", Quote(name),
                      name_space.empty() ? "" : " of namespace " + Quote(name_space));
}

absl::Status NodeLostError(const v1::Epoch& epoch, const v1::Epoch::Node& node,
                           absl::string_view cause) {
  return PeerLostError(
      absl::StrFormat("%s lost %s with node %s: %s; check that daemon, then join the group again",
                      DescribeGroup(epoch.namespace_(), epoch.group()), FormatRanks(node.ranks()),
                      Quote(node.member().name()), cause),
      node.ranks());
}

absl::Status CheckClaim(const v1::PeerRequest::ClaimSeat& claim) {
  if (claim.group().empty()) return InvalidArgument("the group's name is empty; give it one");
  FERRY_RETURN_IF_ERROR(CheckName("group name", claim.group()));
  if (claim.size() < 1 || claim.size() > kMaxRanks) {
    return InvalidArgument("the size of %s is %d; it must be from 1 to %d", GroupOf(claim),
                           claim.size(), kMaxRanks);
  }
  if (claim.rank() < 0 || claim.rank() >= claim.size()) {
    return InvalidArgument("there is no rank %d in %s; ranks go from 0 to %d", claim.rank(),
                           GroupOf(claim), claim.size() - 1);
  }
  return FromProto(claim.timeout()).status();
}

void Directory::ClaimSeat(const v1::PeerRequest::ClaimSeat& request, PeerReply reply) {
  if (absl::Status valid = CheckClaim(request); !valid.ok()) return reply(valid);
  Deferred after;
  const std::lock_guard lock(mutex_);
  Settle(request.claim_id(), absl::CancelledError("the claim was repeated"), after);
  const Name name = {request.namespace_(), request.group()};
  const uint64_t id = request.claim_id();
  // The answer to its first try may have been lost.
  if (const auto live = epoch_of_name_.find(name); live != epoch_of_name_.end()) {
    v1::PeerResponse answer = formed_.at(live->second).AnswerFor(request.member().id());
    if (std::ranges::count(answer.epoch().claim_ids(), id) > 0) {
      return after.Reply(std::move(reply), std::move(answer));
    }
  }
  if (absl::Status vacant = CheckVacancy(request, after); !vacant.ok()) {
    return after.Reply(std::move(reply), vacant);
  }
  Claims& claims = forming_[name];
  claims[request.rank()] = {request, std::move(reply),
                            loop_.After(*FromProto(request.timeout()), [this, id] { Expire(id); })};
  seat_of_claim_[id] = {name, request.rank()};
  if (std::ssize(claims) == request.size()) Form(name, after);
}

absl::Status Directory::CheckVacancy(const v1::PeerRequest::ClaimSeat& request, Deferred& after) {
  if (stopped_) return StoppedError();
  if (withdrawn_.contains(request.claim_id())) {
    return absl::CancelledError("the claim was withdrawn");
  }
  const Name name = {request.namespace_(), request.group()};
  const auto forming = forming_.find(name);
  if (epoch_of_name_.contains(name) ||
      (forming != forming_.end() && forming->second.contains(request.rank()))) {
    return absl::AlreadyExistsError(absl::StrFormat(
        "rank %d of %s is taken; close that group first, or use another name or namespace",
        request.rank(), GroupOf(request)));
  }
  if (forming == forming_.end()) return absl::OkStatus();
  const int size = forming->second.begin()->second.request.size();
  if (size == request.size()) return absl::OkStatus();

  std::vector<int> ranks;
  std::vector<uint64_t> ids;
  for (const auto& [rank, claim] : forming->second) {
    ranks.push_back(rank);
    ids.push_back(claim.request.claim_id());
  }
  absl::Status mismatch = MismatchError(
      absl::StrFormat("ranks disagree on the size of %s: %s gave %d; rank %d gave %d",
                      GroupOf(request), FormatRanks(ranks), size, request.rank(), request.size()),
      {request.rank()});
  for (const uint64_t id : ids) Settle(id, mismatch, after);
  return mismatch;
}

void Directory::Settle(uint64_t claim_id, absl::StatusOr<v1::PeerResponse> answer,
                       Deferred& after) {
  const auto seat = seat_of_claim_.extract(claim_id);
  if (!seat) return;
  const auto& [name, rank] = seat.mapped();
  Claims& claims = forming_.at(name);
  Claim& claim = claims.at(rank);
  loop_.Cancel(claim.deadline);
  after.Reply(std::move(claim.reply), std::move(answer));
  claims.erase(rank);
  if (claims.empty()) forming_.erase(name);
}

v1::PeerResponse Directory::Formed::AnswerFor(uint64_t member_id) const {
  v1::PeerResponse answer;
  if (const auto ids = claim_ids.find(member_id); ids != claim_ids.end()) {
    *answer.mutable_epoch() = epoch;
    answer.mutable_epoch()->mutable_claim_ids()->Add(ids->second.begin(), ids->second.end());
  }
  return answer;
}

void Directory::Form(const Name& name, Deferred& after) {
  const uint64_t epoch_id = epoch_of_name_[name] = RandomId();
  Formed& formed = formed_[epoch_id];
  v1::Epoch& epoch = formed.epoch;
  epoch.set_id(epoch_id);
  epoch.set_namespace_(name.first);
  epoch.set_group(name.second);
  std::map<uint64_t, v1::Epoch::Node*> nodes;
  for (const auto& [rank, claim] : forming_.at(name)) {
    const v1::Member& member = claim.request.member();
    v1::Epoch::Node*& node = nodes[member.id()];
    if (node == nullptr) {
      node = epoch.add_nodes();
      *node->mutable_member() = member;
    }
    node->add_ranks(rank);
    formed.claim_ids[member.id()].push_back(claim.request.claim_id());
  }
  for (const auto& [member_id, ids] : formed.claim_ids) {
    v1::PeerResponse answer = formed.AnswerFor(member_id);
    for (const uint64_t id : ids) Settle(id, std::exchange(answer, {}), after);
  }
}

void Directory::Expire(uint64_t claim_id) {
  Deferred after;
  const std::lock_guard lock(mutex_);
  const auto seat = seat_of_claim_.find(claim_id);
  if (seat == seat_of_claim_.end()) return;
  const Claims& claims = forming_.at(seat->second.first);
  const v1::PeerRequest::ClaimSeat& request = claims.at(seat->second.second).request;
  std::vector<int> missing;
  for (int rank = 0; rank < request.size(); ++rank) {
    if (!claims.contains(rank)) missing.push_back(rank);
  }
  const absl::Status error =
      TimeoutError(absl::StrFormat("%s of %s did not join in time; check their logs, and that "
                                   "their daemons are in this cluster",
                                   FormatRanks(missing), GroupOf(request)),
                   missing);
  // All give up together: one by one, the later ones would blame those who had gone before.
  std::vector<uint64_t> ids;
  for (const auto& [rank, claim] : claims) ids.push_back(claim.request.claim_id());
  for (const uint64_t id : ids) Settle(id, error, after);
}

void Directory::WithdrawClaim(uint64_t claim_id) {
  Deferred after;
  const std::lock_guard lock(mutex_);
  Settle(claim_id, absl::CancelledError("the claim was withdrawn"), after);
  withdrawn_.insert(claim_id);
  loop_.After(absl::Minutes(1), [this, claim_id] {
    const std::lock_guard relock(mutex_);
    withdrawn_.erase(claim_id);
  });
}

void Directory::Exchange(const v1::PeerRequest::Exchange& request, PeerReply reply) {
  Deferred after;
  const std::lock_guard lock(mutex_);
  const auto formed = formed_.find(request.epoch_id());
  if (formed == formed_.end()) {
    return after.Reply(std::move(reply),
                       absl::AbortedError("a rank left while the group was forming"));
  }
  auto& exchange = formed->second.exchange;
  const int node_count = formed->second.epoch.nodes_size();
  if (request.node() < 0 || request.node() >= node_count || request.parts_size() != node_count ||
      exchange.contains(request.node())) {
    return after.Reply(std::move(reply),
                       InvalidArgument("node %d sent a malformed exchange", request.node()));
  }
  exchange[request.node()] = {request, std::move(reply)};
  if (std::ssize(exchange) < node_count) return;
  for (auto& [receiver, call] : exchange) {
    v1::PeerResponse response;
    for (const auto& [sender, other] : exchange) response.add_parts(other.first.parts(receiver));
    after.Reply(std::move(call.second), std::move(response));
  }
  exchange.clear();
}

void Directory::Retire(uint64_t epoch_id, const absl::Status& error) {
  Deferred after;
  const std::lock_guard lock(mutex_);
  RetireLocked(epoch_id, error.ok() ? absl::AbortedError("the group has ended") : error, after);
}

void Directory::RetireLocked(uint64_t epoch_id, const absl::Status& error, Deferred& after) {
  const auto retired = formed_.extract(epoch_id);
  if (!retired) return;
  Formed& formed = retired.mapped();
  epoch_of_name_.erase({formed.epoch.namespace_(), formed.epoch.group()});
  for (auto& [node, call] : formed.exchange) after.Reply(std::move(call.second), error);
}

void Directory::Forget(uint64_t member_id, const std::string& cause) {
  Deferred after;
  const std::lock_guard lock(mutex_);
  for (auto next = seat_of_claim_.begin(); next != seat_of_claim_.end();) {
    const auto [id, seat] = *next++;
    if (forming_.at(seat.first).at(seat.second).request.member().id() == member_id) {
      Settle(id, absl::UnavailableError("the coordinator lost this node: " + cause), after);
    }
  }
  std::map<uint64_t, absl::Status> lost;
  for (const auto& [id, formed] : formed_) {
    for (const v1::Epoch::Node& node : formed.epoch.nodes()) {
      if (node.member().id() == member_id) lost[id] = NodeLostError(formed.epoch, node, cause);
    }
  }
  for (const auto& [id, error] : lost) RetireLocked(id, error, after);
}

void Directory::Stop() {
  Deferred after;
  const std::lock_guard lock(mutex_);
  stopped_ = true;
  while (!seat_of_claim_.empty()) Settle(seat_of_claim_.begin()->first, StoppedError(), after);
  while (!formed_.empty()) RetireLocked(formed_.begin()->first, StoppedError(), after);
}

}  // namespace ferry::server
