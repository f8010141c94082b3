#include "tests/harness/cluster.h"
#include "tests/harness/matchers.h"

namespace ferry {
namespace {

TEST(UnheardPublishTest, CloseReturnsTheErrorOnceAndPrintsIt) {
  const auto cluster = StartCluster(1);
  const Client client = Connect(*cluster);
  const Tensor half = Must(client.Zeros({1}, DType::kFloat32, {.shard = Shard{{2}, {0}}}));
  Must(client.Publish("m", {{"w", half}}, {.version = 7}));

  testing::internal::CaptureStderr();
  const absl::Status& failure = client.Close();
  EXPECT_THAT(testing::internal::GetCapturedStderr(), testing::HasSubstr("version 7 of 'm'"));
  EXPECT_TRUE(absl::IsFailedPrecondition(failure)) << failure;
  EXPECT_OK(client.Close());
}

}  // namespace
}  // namespace ferry
