// Messages that are repeated, lost or overtaken, which real daemons cannot be made to show at will.
#include "server/cluster/directory.h"

#include <deque>

#include "tests/harness/matchers.h"

namespace ferry::server {
namespace {

using absl::StatusCode;
using Request = v1::PeerRequest::ClaimSeat;

v1::Member FromAddress(const std::string& address) {
  v1::Member member;
  member.set_address(address);
  return member;
}

class DirectoryTest : public testing::Test {
 protected:
  // The result changes when the claim is answered. Each rank has a member of its own.
  const absl::StatusOr<v1::PeerResponse>& Claim(uint64_t id, int rank,
                                                Request::Kind kind = Request::KIND_JOIN,
                                                uint64_t slot = 0) {
    v1::PeerRequest::ClaimSeat claim;
    claim.set_claim_id(id);
    claim.set_seat_id(kind == Request::KIND_JOIN ? id : slot);
    claim.set_kind(kind);
    *claim.mutable_member() = FromAddress("node" + std::to_string(rank));
    claim.mutable_member()->set_id(100 + rank);
    claim.set_group("g");
    claim.set_rank(rank);
    claim.set_size(2);
    claim.mutable_timeout()->set_seconds(600);
    auto& answer = answers_.emplace_back(absl::UnknownError("waiting"));
    directory_->ClaimSlot(claim, [&answer](auto response) { answer = response; });
    return answer;
  }

  void Withdraw(uint64_t claim_id, uint64_t seat_id) {
    v1::PeerRequest::Withdraw request;
    request.set_group("g");
    request.set_claim_id(claim_id);
    request.set_seat_id(seat_id);
    directory_->Withdraw(request);
  }

  void Retire(uint64_t epoch_id, int reporting_rank, std::vector<int> silent_ranks) {
    v1::PeerRequest::RetireEpoch request;
    request.set_epoch_id(epoch_id);
    request.set_member_id(100 + reporting_rank);
    request.mutable_silent_ranks()->Add(silent_ranks.begin(), silent_ranks.end());
    directory_->Retire(request);
  }

  void Restore(const v1::Epoch& epoch, int rank, uint64_t seat_id) {
    v1::PeerRequest::RestoreEpoch request;
    *request.mutable_epoch() = epoch;
    request.set_member_id(100 + rank);
    request.add_held_seat_ids(seat_id);
    directory_->Restore(request, FromAddress("coordinator"));
  }

  // With slots 1 and 2.
  v1::Epoch Form() {
    Claim(1, 0);
    return Must(Claim(2, 1)).epoch();
  }

  std::deque<absl::StatusOr<v1::PeerResponse>> answers_;
  std::unique_ptr<EventLoop> loop_ = Must(EventLoop::Start());
  std::shared_ptr<Directory> directory_ = std::make_shared<Directory>(*loop_, absl::Hours(1));
};

TEST_F(DirectoryTest, ARepeatedClaimGetsTheSameEpochUntilItIsRetired) {
  Claim(1, 0);
  const auto& repeated = Claim(1, 0);
  const uint64_t epoch = Must(Claim(2, 1)).epoch().id();
  EXPECT_EQ(Must(repeated).epoch().id(), epoch);
  EXPECT_EQ(Must(Claim(1, 0)).epoch().id(), epoch);
  EXPECT_THAT(Claim(3, 0), Fails(StatusCode::kAlreadyExists));

  Retire(epoch, 0, {});
  EXPECT_THAT(Claim(3, 0), Fails(StatusCode::kAlreadyExists)) << "its holder may want to recover";
  Withdraw(0, 1);
  Withdraw(0, 2);
  Claim(3, 0);
  EXPECT_NE(Must(Claim(4, 1)).epoch().id(), epoch);
}

TEST_F(DirectoryTest, AWithdrawalMayOvertakeItsClaim) {
  Withdraw(1, 1);
  EXPECT_THAT(Claim(1, 0), Fails(StatusCode::kCancelled));
  EXPECT_THAT(Claim(2, 0), Fails(StatusCode::kUnknown, "waiting"));
}

TEST_F(DirectoryTest, ALostMembersSlotsComeFree) {
  const auto& lost = Claim(1, 0);
  directory_->Forget(MemberId{100}, "gone");
  EXPECT_THAT(lost, Fails(StatusCode::kUnavailable, "gone"));
  Claim(2, 0);
  EXPECT_OK(Claim(3, 1));
  directory_->Forget(MemberId{101}, "gone");
  EXPECT_THAT(Claim(4, 1), Fails(StatusCode::kUnknown, "waiting"));
}

TEST_F(DirectoryTest, OfTwoDaemonsThatBlameEachOtherOnlyOneGoesOn) {
  const uint64_t epoch = Form().id();
  Retire(epoch, 1, {0});
  Retire(epoch, 0, {1});
  EXPECT_THAT(Claim(3, 0, Request::KIND_SHRINK, 1), IsPeerLost({0}, "goes on without"));
  EXPECT_EQ(Must(Claim(4, 1, Request::KIND_SHRINK, 2)).epoch().nodes_size(), 1);
}

TEST_F(DirectoryTest, ADaemonThatItHasLostCannotBlameTheOthers) {
  const v1::Epoch epoch = Form();
  directory_->Forget(MemberId{101}, "cut off");
  Retire(epoch.id(), 1, {0});
  EXPECT_OK(Claim(3, 0, Request::KIND_SHRINK, 1));
}

TEST_F(DirectoryTest, AnOldEpochThatIsRestoredDoesNotUnfenceItsSlots) {
  const v1::Epoch old = Form();
  directory_->Forget(MemberId{101}, "cut off");
  Must(Claim(3, 0, Request::KIND_SHRINK, 1));
  Restore(old, 1, 2);
  EXPECT_THAT(Claim(4, 1, Request::KIND_RECOVER, 2), IsPeerLost({1}));
}

TEST_F(DirectoryTest, AnEpochThatRanOnWhileItsDaemonsWereLostTakesItsNameBack) {
  const v1::Epoch epoch = Form();
  directory_->Forget(MemberId{100}, "cut off");
  directory_->Forget(MemberId{101}, "cut off");
  EXPECT_EQ(directory_->size(), 0);
  const auto& intruder = Claim(3, 1);
  Restore(epoch, 0, 1);
  EXPECT_THAT(intruder, Fails(StatusCode::kAlreadyExists));
  Withdraw(0, 1);
  Withdraw(0, 2);
  EXPECT_EQ(directory_->size(), 0);
}

TEST_F(DirectoryTest, ASlotStaysFencedWhenTheOthersHaveClosed) {
  const v1::Epoch old = Form();
  directory_->Forget(MemberId{101}, "cut off");
  Must(Claim(3, 0, Request::KIND_SHRINK, 1));
  Withdraw(0, 1);
  Restore(old, 1, 2);
  EXPECT_EQ(directory_->size(), 0);
  Claim(4, 0);
  EXPECT_THAT(Claim(5, 1, Request::KIND_RECOVER, 2), IsPeerLost({1}));
  EXPECT_THAT(Claim(6, 1, Request::KIND_SHRINK, 2), IsPeerLost({1}));
}

TEST_F(DirectoryTest, AfterARestartNoOneShrinksBeforeTheOthersHaveBeenHeard) {
  const v1::Epoch old = Form();
  Withdraw(0, 1);
  Withdraw(0, 2);  // Now it knows nothing.
  v1::Epoch newer = old;
  newer.set_id(1);
  newer.set_serial(old.serial() + 1);
  newer.mutable_nodes()->RemoveLast();

  Restore(old, 1, 2);
  Retire(old.id(), 1, {0});
  const auto& stale = Claim(3, 1, Request::KIND_SHRINK, 2);
  EXPECT_THAT(stale, Fails(StatusCode::kUnknown, "waiting"));
  Restore(newer, 0, 1);
  EXPECT_THAT(stale, IsPeerLost({1}));
}

TEST_F(DirectoryTest, AnEpochWhoseAnswerWasLostEndsWithTheClaimsWithdrawal) {
  Form();
  Withdraw(2, 2);
  EXPECT_THAT(Claim(3, 1), Fails(StatusCode::kUnknown, "waiting"));
}

}  // namespace
}  // namespace ferry::server
