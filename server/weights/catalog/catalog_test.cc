#include "server/weights/catalog/catalog.h"

#include <optional>

#include "gtest/gtest.h"

namespace ferry::server {
namespace {

TEST(CatalogTest, AClientsRequestWaitsForTheCoordinatorToStart) {
  Catalog catalog({.member_id = MemberId{1}}, {.watch = [](const v1::Member&) {}});
  v1::CatalogRequest list, hello;
  list.mutable_list();
  hello.mutable_hello()->mutable_member()->set_id(1);
  std::optional<absl::Status> listed;
  {
    Deferred after;
    catalog.Serve(list, [&](const auto& answer) { listed = answer.status(); }, {{}, after});
  }
  EXPECT_EQ(listed, std::nullopt);
  {
    Deferred after;
    catalog.Serve(hello, [](const auto&) {}, {{}, after});
    catalog.Tick({catalog.next_tick(), after});
  }
  EXPECT_EQ(listed, absl::OkStatus());
}

}  // namespace
}  // namespace ferry::server
