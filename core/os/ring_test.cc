#include "core/os/ring.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <array>
#include <random>
#include <thread>

#include "tests/harness/matchers.h"

namespace ferry {
namespace {

std::array<UniqueFd, 2> SocketPair() {
  std::array<int, 2> fds = {};
  EXPECT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, fds.data()), 0);
  return {UniqueFd(fds[0]), UniqueFd(fds[1])};
}

// False if the bell that was asked for never rings.
bool Sleep(const Ring& ring) {
  pollfd bell = {.fd = ring.socket(), .events = POLLIN};
  return poll(&bell, 1, 30'000) == 1 && ring.AnswerBell();
}

class RingTest : public testing::Test {
 protected:
  std::array<UniqueFd, 2> sockets_ = SocketPair();
  UniqueFd memory_ = Must(Ring::NewMemory());
  Ring client_ = Must(Ring::Open(memory_.get(), sockets_[0], Ring::End::kClient));
  Ring daemon_ = Must(Ring::Open(memory_.get(), sockets_[1], Ring::End::kDaemon));
};

TEST_F(RingTest, BytesArriveInOrderAndNoWakeUpIsLost) {
  std::mt19937 random(1);
  std::string sent;
  sent.resize(20'000'000);
  for (char& byte : sent) byte = static_cast<char>(random());
  const std::jthread writer([&] {
    for (absl::string_view rest = sent; !rest.empty();) {
      absl::string_view part = rest.substr(0, 1 + random() % (2 << random() % 18));
      rest.remove_prefix(part.size());
      for (client_.PutOrAskForRoom(part); !part.empty(); client_.PutOrAskForRoom(part)) {
        ASSERT_TRUE(Sleep(client_));
      }
    }
  });
  std::string received;
  while (received.size() < sent.size()) {
    if (daemon_.Take(received, std::min(sent.size(), received.size() + 9973))) continue;
    ASSERT_TRUE(!daemon_.AskForBytes() || Sleep(daemon_));
  }
  EXPECT_TRUE(received == sent);
}

TEST_F(RingTest, AScribbledMemoryKeepsTheOtherEndWithinIt) {
  const auto size = static_cast<size_t>(lseek(memory_.get(), 0, SEEK_END));
  auto* const words =
      static_cast<uint32_t*>(mmap(nullptr, size, PROT_WRITE, MAP_SHARED, memory_.get(), 0));
  std::mt19937 random(2);
  const std::string much(4 * size, 'x');
  for (int round = 0; round < 100; ++round) {
    std::generate_n(words, size / sizeof(*words), std::ref(random));
    std::string taken;
    daemon_.Take(taken, much.size());
    EXPECT_LE(taken.size(), size / 2);
    absl::string_view rest = much;
    daemon_.Put(rest);
    EXPECT_LE(much.size() - rest.size(), size / 2);
  }
  munmap(words, size);
  EXPECT_NE(ftruncate(memory_.get(), 0), 0);
}

TEST_F(RingTest, APingIsAnsweredAndAClosingExplained) {
  client_.Ping();
  ASSERT_TRUE(Sleep(daemon_));
  ASSERT_TRUE(Sleep(client_));
  daemon_.Close("it is shutting down");
  EXPECT_FALSE(client_.AnswerBell());
  EXPECT_EQ(client_.reason(), "it is shutting down");
}

}  // namespace
}  // namespace ferry
