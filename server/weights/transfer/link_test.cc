#include "server/weights/transfer/link.h"

#include "server/transport/memory_transport.h"
#include "tests/harness/matchers.h"

namespace ferry::server {
namespace {

class LinkPoolTest : public testing::Test {
 protected:
  ~LinkPoolTest() override { loop_->Stop(); }

  Link NewLink(uint64_t id) { return {LinkId{id}, Must(new_transport_(kReaderEnd, 2))}; }

  const TransportFactory new_transport_ = MemoryTransportFactory();
  const std::unique_ptr<EventLoop> loop_ = Must(EventLoop::Start());
  BlockingPool blocking_;
  LinkPool links_{new_transport_, *loop_, blocking_};
};

TEST_F(LinkPoolTest, EachLinkIsTakenOnceAndOnlyUnderItsKey) {
  links_.Put(7, NewLink(1));
  links_.Put(7, NewLink(2));
  links_.Put(9, NewLink(3));
  EXPECT_EQ(links_.Take(8).transport, nullptr);
  EXPECT_EQ(links_.Take(7).id, LinkId{1});
  EXPECT_EQ(links_.Take(7).id, LinkId{2});
  EXPECT_EQ(links_.Take(7).transport, nullptr);
  EXPECT_EQ(links_.Take(9).id, LinkId{3});
}

TEST_F(LinkPoolTest, LinksPastTheLimitAreClosed) {
  std::vector<std::weak_ptr<Transport>> transports;
  for (uint64_t id = 1; id <= 1000; ++id) {
    const Link link = NewLink(id);
    transports.push_back(link.transport);
    links_.Put(id, link);
  }
  blocking_.Stop();
  EXPECT_FALSE(transports[0].expired());
  EXPECT_TRUE(transports[256].expired() && transports.back().expired());
}

}  // namespace
}  // namespace ferry::server
