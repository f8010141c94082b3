#include "server/transport/transport.h"

#include <netinet/in.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <future>

#include "server/transport/gloo_transport.h"
#include "server/transport/memory_transport.h"
#include "tests/harness/bytes.h"
#include "tests/harness/matchers.h"

namespace ferry::server {
namespace {

constexpr absl::Duration kPatience = absl::Seconds(30);

class TransportTest : public testing::TestWithParam<std::string> {
 protected:
  TransportTest() {
    std::signal(SIGPIPE, SIG_IGN);
    const TransportFactory factory =
        GetParam() == "Gloo" ? GlooTransportFactory("127.0.0.1") : MemoryTransportFactory();
    for (int node = 0; node < 3; ++node) nodes_.push_back(Must(factory(node, 3)));
    std::vector<std::future<absl::Status>> connecting;
    for (int node = 0; node < 3; ++node) {
      std::vector<std::string> addresses;
      for (const auto& other : nodes_) addresses.push_back(other->Addresses()[node]);
      connecting.push_back(
          std::async(std::launch::async, &Transport::Connect, nodes_[node], addresses));
    }
    for (auto& connected : connecting) Must(connected.get());
  }

  std::future<absl::Status> StartReceiving(int node, int from, Bytes& into) {
    return std::async(std::launch::async, [=, this, &into] {
      return nodes_[node]->Transfer(7, {}, {{from, into.data(), std::ssize(into)}}, kPatience);
    });
  }

  std::vector<std::shared_ptr<Transport>> nodes_;
};
INSTANTIATE_TEST_SUITE_P(, TransportTest, testing::Values("Gloo", "Memory"),
                         [](const auto& info) { return info.param; });

TEST_P(TransportTest, MessagesOfOneTagMatchInOrder) {
  const Bytes large = RandomBytes(5'000'001, 1), small = RandomBytes(3, 2);
  Bytes first(large.size()), second(small.size());
  auto sent = std::async(std::launch::async, [&] {
    return nodes_[0]->Transfer(
        7, {{2, large.data(), std::ssize(large)}, {2, nullptr, 0}, {2, small.data(), 3}}, {},
        kPatience);
  });
  EXPECT_OK(nodes_[2]->Transfer(
      7, {}, {{0, first.data(), std::ssize(first)}, {0, nullptr, 0}, {0, second.data(), 3}},
      kPatience));
  EXPECT_OK(sent.get());
  EXPECT_TRUE(SameBytes(first, large));
  EXPECT_TRUE(SameBytes(second, small));
}

TEST_P(TransportTest, AbortWakesItsOwnWaiterAndItsPeers) {
  Bytes own(8, kGuard), peers(8, kGuard);
  auto waiting = StartReceiving(0, 1, own), peer = StartReceiving(2, 0, peers);
  EXPECT_EQ(waiting.wait_for(std::chrono::milliseconds(20)), std::future_status::timeout);
  nodes_[0]->Abort();
  EXPECT_THAT(waiting.get(), Fails(absl::StatusCode::kCancelled));
  EXPECT_THAT(peer.get(), BlamesRanks(std::vector{0}));

  const Bytes late(8);
  nodes_[1]->Transfer(7, {{0, late.data(), 8}}, {}, kPatience).IgnoreError();
  EXPECT_FALSE(StartReceiving(0, 1, own).get().ok());
  EXPECT_TRUE(SameBytes(own, Bytes(8, kGuard)));
}

TEST_P(TransportTest, ATimeoutBlamesTheSilentNode) {
  std::byte byte{};
  EXPECT_THAT(nodes_[0]->Transfer(7, {}, {{2, &byte, 1}}, absl::Milliseconds(10)),
              BlamesRanks(std::vector{2}));
}

TEST_P(TransportTest, AMessageThatIsTooLongBreaksOnlyTheLink) {
  const Bytes sent(16);
  Bytes own(16, kGuard);
  auto sending = std::async(std::launch::async, [&] {
    return nodes_[1]->Transfer(7, {{0, sent.data(), 16}}, {}, kPatience);
  });
  EXPECT_THAT(nodes_[0]->Transfer(7, {}, {{1, own.data(), 8}}, absl::Seconds(1)),
              BlamesRanks(std::vector{1}));
  EXPECT_TRUE(SameBytes(own, Bytes(16, kGuard)));
}

TEST(GlooTransportTest, AResetBeforeTheAcceptBreaksOnlyTheLink) {
  std::signal(SIGPIPE, SIG_IGN);
  const TransportFactory factory = GlooTransportFactory("127.0.0.1", Traffic::kBulk);
  const std::shared_ptr<Transport> keeps_the_thread = Must(factory(0, 2));
  for (int i = 0; i < 50; ++i) {
    const std::shared_ptr<Transport> transport = Must(factory(0, 2));
    const std::string address = transport->Addresses()[1];  // It starts with a sockaddr.
    sockaddr_in listener = {};
    std::memcpy(&listener, address.data(), sizeof(listener));
    const int peer = socket(AF_INET, SOCK_STREAM, 0);
    const linger resets = {.l_onoff = 1};
    ASSERT_EQ(setsockopt(peer, SOL_SOCKET, SO_LINGER, &resets, sizeof(resets)), 0);
    ASSERT_EQ(connect(peer, reinterpret_cast<sockaddr*>(&listener), sizeof(listener)), 0);
    close(peer);
    std::this_thread::yield();
    std::byte byte{};
    EXPECT_THAT(transport->Transfer(7, {}, {{1, &byte, 1}}, kPatience),
                BlamesRanks(std::vector{1}));
  }
}

TEST(GlooTransportTest, AnAbortDuringARefusedConnectionLeavesTheThreadWorking) {
  const TransportFactory factory = GlooTransportFactory("127.0.0.1");
  const std::shared_ptr<Transport> keeps_the_thread = Must(factory(0, 2));
  for (int i = 0; i < 50; ++i) {
    const std::shared_ptr<Transport> transport = Must(factory(0, 2)), gone = Must(factory(1, 2));
    const std::vector<std::string> addresses = {"", gone->Addresses()[0]};
    gone->Abort();
    auto connecting = std::async(std::launch::async, &Transport::Connect, transport, addresses);
    connecting.wait_for(std::chrono::microseconds(500 * i));
    transport->Abort();
    EXPECT_FALSE(connecting.get().ok());
  }
}

TEST(GlooTransportTest, NamesTheFlagWhenItCannotListen) {
  // An address that is reserved for documentation. Nothing is sent to it.
  EXPECT_THAT(GlooTransportFactory("192.0.2.1")(0, 2),
              Fails(absl::StatusCode::kUnavailable, "--advertise"));
}

}  // namespace
}  // namespace ferry::server
