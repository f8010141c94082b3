#include "server/transport/transport.h"

#include <netinet/in.h>
#include <sched.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <future>

#include "server/transport/gloo_transport.h"
#include "server/transport/memory_transport.h"
#include "server/transport/negotiated_transport.h"
#include "server/transport/ucx_transport.h"
#include "tests/harness/bytes.h"
#include "tests/harness/matchers.h"

namespace ferry::server {
namespace {

constexpr absl::Duration kPatience = absl::Seconds(30);

TransportFactory FactoryOf(const std::string& name) {
  if (name == "Memory") return MemoryTransportFactory();
  if (name == "Ucx") return Must(OpenUcx("libucp.so.0", "lo")).factory;
  const TransportFactory gloo = GlooTransportFactory("127.0.0.1");
  return name == "Gloo" ? gloo : NegotiatedTransportFactory({.gloo = gloo, .encrypts = true});
}

class TransportTest : public testing::TestWithParam<std::string> {
 protected:
  TransportTest() {
    std::signal(SIGPIPE, SIG_IGN);
    const TransportFactory factory = FactoryOf(GetParam());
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
INSTANTIATE_TEST_SUITE_P(, TransportTest, testing::Values("Gloo", "Encrypted", "Ucx", "Memory"),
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

TEST_P(TransportTest, AllNodesExchangeLargeMessagesAtOnce) {
  const auto size_of = [](int from, int to) { return 700'001 * (1 + 2 * from + to); };
  std::vector<std::future<void>> running;
  for (int node = 0; node < 3; ++node) {
    running.push_back(std::async(std::launch::async, [=, this] {
      const int next = (node + 1) % 3, last = (node + 2) % 3;
      const Bytes to_next = RandomBytes(size_of(node, next), node);
      const Bytes to_last = RandomBytes(size_of(node, last), node);
      Bytes of_next(size_of(next, node)), of_last(size_of(last, node));
      EXPECT_OK(nodes_[node]->Transfer(3,
                                       {{next, to_next.data(), std::ssize(to_next)},
                                        {last, to_last.data(), std::ssize(to_last)}},
                                       {{next, of_next.data(), std::ssize(of_next)},
                                        {last, of_last.data(), std::ssize(of_last)}},
                                       kPatience));
      EXPECT_TRUE(SameBytes(of_next, RandomBytes(of_next.size(), next)));
      EXPECT_TRUE(SameBytes(of_last, RandomBytes(of_last.size(), last)));
    }));
  }
}

TEST_P(TransportTest, PointToPointTagsMatchInAnyOrderAndMayBeShorter) {
  const Bytes first = RandomBytes(5, 1), second = RandomBytes(2'000'000, 2);
  const auto send = [&](uint64_t tag, const Bytes& bytes) {
    return std::async(std::launch::async, [=, this, &bytes] {
      return nodes_[1]->Transfer(tag, {{0, bytes.data(), std::ssize(bytes), true}}, {}, kPatience);
    });
  };
  auto sent_first = send(kFirstSendTag, first), sent_second = send(kFirstSendTag + 1, second);
  for (const int index : {1, 0}) {
    Bytes room(3'000'000, kGuard), expected = index == 0 ? first : second;
    EXPECT_OK(nodes_[0]->Transfer(kFirstSendTag + index, {},
                                  {{1, room.data(), std::ssize(room), true}}, kPatience));
    expected.resize(room.size(), kGuard);
    EXPECT_TRUE(SameBytes(room, expected));
  }
  EXPECT_OK(sent_first.get());
  EXPECT_OK(sent_second.get());
}

TEST_P(TransportTest, EitherEndMayCloseRightAfterItsLastTransfer) {
  for (const int closing : {1, 2}) {
    const int sender = closing == 1 ? 1 : 0, receiver = closing == 1 ? 0 : 2;
    const Bytes sent = RandomBytes(100, closing);
    Bytes received(100);
    auto sending = std::async(std::launch::async, [&] {
      EXPECT_OK(nodes_[sender]->Transfer(7, {{receiver, sent.data(), 100}}, {}, kPatience));
      if (sender == closing) nodes_[sender] = nullptr;
    });
    EXPECT_OK(StartReceiving(receiver, sender, received).get());
    if (receiver == closing) nodes_[receiver] = nullptr;
    sending.get();
    EXPECT_TRUE(SameBytes(received, sent));
  }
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

TEST(GlooTransportTest, AStrangersZerosBreakTheLinkAtOnce) {
  std::signal(SIGPIPE, SIG_IGN);
  const std::shared_ptr<Transport> transport = Must(GlooTransportFactory("127.0.0.1")(0, 2));
  sockaddr_in listener = {};
  std::memcpy(&listener, transport->Addresses()[1].data(), sizeof(listener));
  const int stranger = socket(AF_INET, SOCK_STREAM, 0);
  ASSERT_EQ(connect(stranger, reinterpret_cast<sockaddr*>(&listener), sizeof(listener)), 0);
  const Bytes zeros(4096);
  ASSERT_EQ(write(stranger, zeros.data(), zeros.size()), 4096);
  const timeval patience = absl::ToTimeval(kPatience);
  ASSERT_EQ(setsockopt(stranger, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience)), 0);
  char byte = 0;
  EXPECT_TRUE(read(stranger, &byte, 1) == 0 || errno == ECONNRESET);
  close(stranger);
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

// Under ASan, this fails if Gloo's thread touches a link after it has woken the link's owner. On
// one core, the owner runs as soon as it is woken.
TEST(GlooTransportTest, ALinkMayBeFreedAsSoonAsItHasBroken) {
  std::async(std::launch::async, [] {
    cpu_set_t core = {};
    CPU_SET(sched_getcpu(), &core);
    ASSERT_EQ(sched_setaffinity(0, sizeof(core), &core), 0);
    const TransportFactory factory = GlooTransportFactory("127.0.0.1", Traffic::kBulk);
    for (int i = 0; i < 100; ++i) {
      std::shared_ptr<Transport> own = Must(factory(0, 2));
      const std::shared_ptr<Transport> peer = Must(factory(1, 2));
      auto connected = std::async(std::launch::async, &Transport::Connect, peer,
                                  std::vector<std::string>{own->Addresses()[1], ""});
      Must(own->Connect({"", peer->Addresses()[0]}));
      Must(connected.get());
      std::byte into;
      std::future<void> aborted;
      const auto abort = [&] { aborted = std::async(std::launch::async, &Transport::Abort, peer); };
      EXPECT_FALSE(own->TransferWhile(7, {}, {{1, &into, 1}}, kPatience, abort).ok());
      own.reset();
    }
  }).get();
}

TEST(GlooTransportTest, NamesTheFlagWhenItCannotListen) {
  // An address that is reserved for documentation. Nothing is sent to it.
  EXPECT_THAT(GlooTransportFactory("192.0.2.1")(0, 2),
              Fails(absl::StatusCode::kUnavailable, "--advertise"));
}

}  // namespace
}  // namespace ferry::server
