// Messages that are repeated, lost or overtaken, which real daemons cannot be made to show at will.
#include "server/cluster/directory.h"

#include <deque>

#include "tests/harness/matchers.h"

namespace ferry::server {
namespace {

using absl::StatusCode;

class DirectoryTest : public testing::Test {
 protected:
  // The result changes when the claim is answered. Each rank has a member of its own.
  const absl::StatusOr<v1::PeerResponse>& Claim(uint64_t id, int rank) {
    v1::PeerRequest::ClaimSeat claim;
    claim.set_claim_id(id);
    claim.mutable_member()->set_id(100 + rank);
    claim.set_group("g");
    claim.set_rank(rank);
    claim.set_size(2);
    claim.mutable_timeout()->set_seconds(600);
    auto& answer = answers_.emplace_back(absl::UnknownError("waiting"));
    directory_.ClaimSeat(claim, [&answer](auto response) { answer = response; });
    return answer;
  }

  std::deque<absl::StatusOr<v1::PeerResponse>> answers_;
  std::unique_ptr<EventLoop> loop_ = Must(EventLoop::Start());
  Directory directory_{*loop_};
};

TEST_F(DirectoryTest, ARepeatedClaimGetsTheSameEpochUntilItIsRetired) {
  Claim(1, 0);
  const auto& repeated = Claim(1, 0);
  const uint64_t epoch = Must(Claim(2, 1)).epoch().id();
  EXPECT_EQ(Must(repeated).epoch().id(), epoch);
  EXPECT_EQ(Must(Claim(1, 0)).epoch().id(), epoch);
  EXPECT_THAT(Claim(3, 0), Fails(StatusCode::kAlreadyExists));

  directory_.Retire(epoch, absl::AbortedError(""));
  Claim(3, 0);
  EXPECT_NE(Must(Claim(4, 1)).epoch().id(), epoch);
}

TEST_F(DirectoryTest, AWithdrawalMayOvertakeItsClaim) {
  directory_.WithdrawClaim(1);
  EXPECT_THAT(Claim(1, 0), Fails(StatusCode::kCancelled));
  EXPECT_THAT(Claim(2, 0), Fails(StatusCode::kUnknown, "waiting"));
}

TEST_F(DirectoryTest, ALostMembersSeatsComeFree) {
  const auto& lost = Claim(1, 0);
  directory_.Forget(100, "gone");
  EXPECT_THAT(lost, Fails(StatusCode::kUnavailable, "gone"));
  Claim(2, 0);
  EXPECT_OK(Claim(3, 1));
  directory_.Forget(101, "gone");
  EXPECT_THAT(Claim(4, 1), Fails(StatusCode::kUnknown, "waiting"));
}

}  // namespace
}  // namespace ferry::server
