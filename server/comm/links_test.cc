#include "server/comm/links.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <atomic>
#include <cmath>
#include <csignal>
#include <cstring>
#include <deque>
#include <future>

#include <thread>
#include "core/wire.h"
#include "server/device/cpu/cpu_device.h"
#include "server/transport/gloo_transport.h"
#include "tests/harness/matchers.h"

namespace ferry::server {
namespace {

// Two nodes that share one coordinator in this process, and link up over real Gloo on loopback.
class LinksTest : public testing::Test {
 protected:
  // Answers probes, and keeps watches waiting.
  struct QuietPeers : PeerControl {
    void Call(const std::string&, v1::PeerRequest request, absl::Duration,
              PeerReply reply) override {
      if (Must(FromProto(request.watch().hold())) == absl::ZeroDuration()) {
        reply(v1::PeerResponse());
      }
    }
  };

  LinksTest() {
    std::signal(SIGPIPE, SIG_IGN);
    cluster_.Join([](const absl::Status&) {});
    for (const int self : {0, 1}) {
      exchanges_.emplace_back(
          self, 2, [this](int to, const auto& pass, auto...) { exchanges_[to].Hear(pass); });
    }
    for (const int rank : {0, 1}) {
      v1::PeerRequest request;
      v1::PeerRequest::ClaimSeat& claim = *request.mutable_claim_seat();
      claim.set_claim_id(1 + rank);
      claim.mutable_member()->set_id(1 + rank);
      claim.set_group("g");
      claim.set_rank(rank);
      claim.set_size(2);
      claim.mutable_timeout()->set_seconds(60);
      cluster_.AskCoordinator(request, absl::Seconds(60), [this](auto response) {
        epoch_id_ = EpochId{Must(response).epoch().id()};
      });
    }
  }

  ~LinksTest() override {
    loop_->Stop();
    threads_.Stop();
  }

  // A stranger gets to both nodes' ports first, in the first `spoilt_attempts` attempts.
  std::vector<absl::Status> Link(int spoilt_attempts) {
    std::vector<std::future<absl::Status>> linking;
    for (const int self : {0, 1}) {
      linking.push_back(std::async(std::launch::async, [=, this] {
        std::vector<UniqueFd> strangers;
        const auto spoil = [&](int node, int node_count) {
          const std::shared_ptr<Transport> transport = Must(gloo_(node, node_count));
          if (std::ssize(strangers) < spoilt_attempts) {
            strangers.push_back(Intrude(transport->Addresses()[1 - node]));
          }
          return transport;
        };
        const GroupServices services = {cluster_, *loop_, blocking_, memory_, spoil};
        return ConnectLinks(epoch_id_, {{{0}, {1}}, self, 2}, services, exchanges_[self], {})
            .status();
      }));
    }
    return {linking[0].get(), linking[1].get()};
  }

  // A Gloo address starts with a sockaddr.
  static UniqueFd Intrude(const std::string& gloo_address) {
    sockaddr_in address = {};
    std::memcpy(&address, gloo_address.data(), sizeof(address));
    if (address.sin_addr.s_addr != htonl(INADDR_LOOPBACK)) throw std::logic_error("not loopback");
    UniqueFd fd(socket(AF_INET, SOCK_STREAM, 0));
    EXPECT_EQ(connect(fd.get(), reinterpret_cast<sockaddr*>(&address), sizeof(address)), 0);
    return fd;
  }

  std::unique_ptr<EventLoop> loop_ = Must(EventLoop::Start());
  QuietPeers peers_;
  Cluster cluster_{{.peer_timeout = absl::Seconds(1)}, peers_, *loop_};
  BlockingPool blocking_;
  ThreadPool threads_{1};
  MemoryManager memory_{*loop_, threads_, NewCpuDevice(threads_), 0};
  TransportFactory gloo_ = GlooTransportFactory("127.0.0.1");
  EpochId epoch_id_ = {};
  std::deque<AddressExchange> exchanges_;
};

TEST_F(LinksTest, TriesAgainWhenAStrangerTakesAPort) {
  EXPECT_THAT(Link(1), testing::Each(absl::OkStatus()));
}

TEST_F(LinksTest, GivesUpOnAllNodesWithTheReason) {
  EXPECT_THAT(Link(3),
              testing::Each(Fails(absl::StatusCode::kUnavailable, "3 attempts", "--advertise")));
}

TEST(AddressExchangeTest, GivesEachNodeWhatEveryOtherHadForItInFewCalls) {
  for (const int count : {2, 3, 7, 8, 9, 33}) {
    std::deque<AddressExchange> exchanges;
    std::atomic<int> call_count = 0;
    for (int self = 0; self < count; ++self) {
      exchanges.emplace_back(self, count, [&](int to, const auto& pass, auto...) {
        ++call_count;
        exchanges[to].Hear(pass);
      });
    }
    const auto address = [](int from, int to) { return absl::StrFormat("%d to %d", from, to); };
    std::vector<std::jthread> nodes;
    for (int self = 0; self < count; ++self) {
      nodes.emplace_back([&, self] {
        std::vector<std::string> own(count), expected(count);
        for (int other = 0; other < count; ++other) {
          own[other] = address(self, other);
          expected[other] = address(other, self);
        }
        EXPECT_EQ(Must(exchanges[self].Run(0, own, {})), expected);
      });
    }
    nodes.clear();
    EXPECT_EQ(call_count, count * std::ceil(std::log2(count)));
  }
}

}  // namespace
}  // namespace ferry::server
