#include "server/weights/catalog/users.h"

#include "gtest/gtest.h"

namespace ferry::server {
namespace {

TEST(UsersTest, TellsOnlyAFewHoldersAndReplacesOneThatIsLost) {
  const ModelName name = {"", "m"};
  std::map<MemberId, std::set<MemberId>> told;
  Users users(MemberId{1000}, [&](MemberId keeper_id, const v1::ModelUser& user) {
    told[keeper_id].insert(IdOf(user));
  });
  v1::Member member;
  for (uint64_t id = 1; id <= 100; ++id) {
    member.set_id(id);
    users.AddHolder(name, IdOf(member));
    users.Add(name, member);
  }
  EXPECT_EQ(told.size(), 1 + 8);
  users.OnMemberLost(MemberId{1}, /*silent_after=*/5, [](const ModelName&) { return 0; });
  EXPECT_EQ(told.size(), 1 + 9);
  for (const auto& [keeper_id, user_ids] : told) EXPECT_EQ(user_ids.size(), 100);
}

}  // namespace
}  // namespace ferry::server
