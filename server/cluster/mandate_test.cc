#include "server/cluster/mandate.h"

#include "gtest/gtest.h"

namespace ferry::server {
namespace {

Mandate::Instant At(int seconds) { return Mandate::Instant(std::chrono::seconds(seconds)); }

// A leader with the members "a" and "b" and a peer timeout of 8 s. All is well at time 0.
class MandateTest : public testing::Test {
 protected:
  MandateTest() {
    for (const char* member : {"a", "b"}) mandate_.OnPromise(member, At(0));
    Renew(0);
  }

  void Renew(int now, bool has_stranded = false) {
    mandate_.OnRenewed(At(now), At(now + 1), has_stranded);
  }
  bool HoldsWithoutEtcd(int now) {
    mandate_.OnRenewalFailed(At(now));
    return mandate_.Holds(At(now));
  }

  Mandate mandate_{std::chrono::seconds(8)};
};

TEST_F(MandateTest, WithoutEtcdLastsAsLongAsEveryPromise) {
  mandate_.OnPromise("a", At(6));
  EXPECT_TRUE(HoldsWithoutEtcd(7));
  EXPECT_FALSE(HoldsWithoutEtcd(8));
  mandate_.OnPromise("b", At(9));
  EXPECT_TRUE(HoldsWithoutEtcd(9));
}

TEST_F(MandateTest, WithoutEtcdOutlastsTheDeathOfOnlyAMinority) {
  mandate_.OnExited("a");
  EXPECT_TRUE(HoldsWithoutEtcd(2));
  mandate_.OnExited("b");
  EXPECT_FALSE(HoldsWithoutEtcd(2));
  mandate_.OnPromise("a", At(3));
  EXPECT_TRUE(HoldsWithoutEtcd(3));
}

TEST_F(MandateTest, WithoutEtcdEndsIfADaemonWasStranded) {
  Renew(1, /*has_stranded=*/true);
  EXPECT_TRUE(mandate_.Holds(At(1)));
  EXPECT_FALSE(HoldsWithoutEtcd(2));
}

TEST_F(MandateTest, WithEtcdOutlastsASilentMinority) {
  mandate_.OnPromise("a", At(6));
  Renew(9);
  EXPECT_TRUE(mandate_.Holds(At(9)));
}

TEST_F(MandateTest, WithEtcdWaitsUntilASilentMajorityCouldHaveReported) {
  Renew(11);
  EXPECT_FALSE(mandate_.Holds(At(11)));
  Renew(12);
  EXPECT_TRUE(mandate_.Holds(At(12)));
}

TEST_F(MandateTest, WithoutEtcdRemembersASilentMajorityForAnHour) {
  Renew(12);
  EXPECT_FALSE(HoldsWithoutEtcd(14));
  Renew(4000);
  EXPECT_TRUE(HoldsWithoutEtcd(4002));
}

TEST_F(MandateTest, ALoneLeaderThatWakesMustFirstTryEtcd) {
  for (const char* member : {"a", "b"}) mandate_.OnExited(member);
  Renew(1);
  EXPECT_FALSE(mandate_.Holds(At(20)));
  EXPECT_TRUE(HoldsWithoutEtcd(20));
}

}  // namespace
}  // namespace ferry::server
