#include "server/cluster/coordinator_link.h"

#include "server/runtime/waiting.h"
#include "tests/harness/matchers.h"

namespace ferry::server {
namespace {

// A member with a peer timeout of 1 ms, whose every join gets the same answer.
class CoordinatorLinkTest : public testing::Test, public PeerControl {
 protected:
  ~CoordinatorLinkTest() override { loop_->Stop(); }

  void Call(const std::string&, v1::PeerRequest, absl::Duration, PeerReply reply) override {
    reply(answer_);
    if (++join_count_ == 3) has_retried_.Set(absl::OkStatus());
  }

  bool IsFreeAfter(absl::StatusOr<v1::PeerResponse> answer, absl::Duration leaders_timeout) {
    answer_ = std::move(answer);
    v1::Term term;
    term.set_number(1);
    term.set_peer_timeout_ms(absl::ToInt64Milliseconds(leaders_timeout));
    link_.Follow(term);
    EXPECT_EQ(has_retried_.AwaitFor(absl::Minutes(1)), absl::OkStatus());
    return link_.HasLostCoordinator();
  }

  absl::Status join_outcome() { return link_.join_outcome(); }

 private:
  absl::StatusOr<v1::PeerResponse> answer_;
  int join_count_ = 0;
  Future<absl::Status> has_retried_;
  v1::Member self_;
  v1::PeerRequest::Origin origin_;
  std::unique_ptr<EventLoop> loop_ = Must(EventLoop::Start());
  CoordinatorLink link_{self_, origin_, absl::Milliseconds(1),
                        *this, *loop_,  {[](const absl::Status&) {}, [] {}}};
};

TEST_F(CoordinatorLinkTest, KeepsItsPromiseForTheLeadersTimeoutThoughConnectionsAreRefused) {
  EXPECT_FALSE(IsFreeAfter(absl::UnavailableError("refused"), absl::Hours(1)));
}

TEST_F(CoordinatorLinkTest, IsFreeOnceTheLeaderSaysThatItsTermHasEnded) {
  v1::PeerResponse ended;
  ended.set_has_term_ended(true);
  EXPECT_TRUE(IsFreeAfter(ended, absl::Hours(1)));
}

TEST_F(CoordinatorLinkTest, HasNotJoinedOnAnAnswerThatNamesNoCoordinator) {
  EXPECT_FALSE(IsFreeAfter(v1::PeerResponse(), absl::Hours(1)));
  EXPECT_TRUE(absl::IsInternal(join_outcome()));
}

TEST_F(CoordinatorLinkTest, IsFreeOfALeaderThatKeepsRejectingItsToken) {
  EXPECT_TRUE(IsFreeAfter(absl::PermissionDeniedError("wrong token"), absl::Milliseconds(150)));
}

}  // namespace
}  // namespace ferry::server
