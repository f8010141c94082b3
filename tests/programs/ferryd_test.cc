#include <sys/resource.h>

#include <csignal>
#include <filesystem>

#include "tests/harness/cluster.h"
#include "tests/harness/matchers.h"
#include "tests/harness/program.h"

namespace ferry {
namespace {

using testing::HasSubstr;

absl::Status TryDaemon(const ConnectOptions& options) {
  FERRY_ASSIGN_OR_RETURN(const Client client, Client::Connect(options));
  return client.CanReshape({}, {}).status();
}

class FerrydTest : public testing::Test {
 protected:
  ScratchFolder folder_;
  const std::string socket_ = folder_.Path("run/a 100%41?#é.sock");
  const ConnectOptions local_ = {.address = "unix:" + socket_};
};

TEST_F(FerrydTest, ServesUntilSigtermAndLeavesNoSocket) {
  const RunningDaemon daemon = StartDaemon({"--socket", socket_});
  EXPECT_EQ(daemon.ready_line, "ferryd ready socket=" + socket_ + " listen=");
  EXPECT_OK(TryDaemon(local_));
  using std::filesystem::perms;
  EXPECT_EQ(std::filesystem::status(socket_).permissions() & ~perms::owner_all, perms::none);

  daemon.process->Signal(SIGTERM);
  EXPECT_EQ(Must(daemon.process->Wait(Deadline())), 0);
  EXPECT_FALSE(std::filesystem::exists(socket_));
  EXPECT_THAT(TryDaemon(local_), Fails(absl::StatusCode::kUnavailable, "no daemon answers"));
}

TEST_F(FerrydTest, IsSmallWhenIdleAndSaysWhereItCanBeReached) {
  const RunningDaemon daemon = StartDaemon(
      {"--socket", socket_, "--listen=127.0.0.1:0", "--insecure", "--advertise=localhost"});
  const v1::NodeStatus status = Must(Must(Client::Connect(local_)).GetStatus());
  EXPECT_GT(status.resident_bytes(), 1'000'000);
  // A sanitizer's own memory is more than that.
  if (std::getenv("FERRY_TEST_SANITIZED") == nullptr) {
    EXPECT_LT(status.resident_bytes(), 60'000'000);
  }
  EXPECT_EQ(status.members(0).address(),
            "localhost" + daemon.tcp_address.substr(daemon.tcp_address.find(':')));
  daemon.process->Signal(SIGINT);
  EXPECT_EQ(Must(daemon.process->Wait(Deadline())), 0);
}

TEST_F(FerrydTest, RefusesASecondDaemonOnItsSocketOrPort) {
  const RunningDaemon first =
      StartDaemon({"--socket", socket_, "--listen=127.0.0.1:0", "--insecure"});

  const Outcome same_socket = RunProgram({kDaemonProgram, "--socket", socket_});
  EXPECT_EQ(same_socket.exit_code, 3);
  EXPECT_THAT(same_socket.output, HasSubstr("is in use"));

  const Outcome same_port = RunProgram({kDaemonProgram, "--socket", folder_.Path("other"),
                                        "--listen", first.tcp_address, "--insecure"});
  EXPECT_EQ(same_port.exit_code, 1);
  EXPECT_THAT(same_port.output, HasSubstr(first.tcp_address + ": the address is in use"));

  EXPECT_OK(TryDaemon(local_));
  EXPECT_OK(TryDaemon({.address = first.tcp_address}));
}

TEST_F(FerrydTest, ReclaimsTheSocketOfAKilledDaemon) {
  StartDaemon({"--socket", socket_}).process.reset();
  ASSERT_TRUE(std::filesystem::exists(socket_));
  const RunningDaemon second = StartDaemon({}, {"FERRY_SOCKET=" + socket_});
  EXPECT_EQ(RunProgram({"client/cli/ferry", "status"}, {"FERRY_SOCKET=" + socket_}).exit_code, 0);
}

TEST_F(FerrydTest, LeavesAFileAtTheSocketPathAlone) {
  const std::string file = folder_.Write("notes", "precious");
  EXPECT_THAT(RunProgram({kDaemonProgram, "--socket", file}).output, HasSubstr("is no socket"));
  EXPECT_EQ(std::filesystem::file_size(file), 8);
}

TEST_F(FerrydTest, GuardsTcpWithTheToken) {
  const RunningDaemon daemon = StartDaemon({"--socket", socket_, "--listen=127.0.0.1:0",
                                            "--token_file", folder_.Write("token", "sesame\r\n")});
  EXPECT_OK(TryDaemon({.address = daemon.tcp_address, .token = "sesame"}));
  for (const char* wrong : {"", "sesam", "sesame2"}) {
    EXPECT_THAT(TryDaemon({.address = daemon.tcp_address, .token = wrong}),
                Fails(absl::StatusCode::kPermissionDenied, "token"));
  }
}

TEST_F(FerrydTest, JoinsACoordinatorThatStartsLaterWithTheSameFlags) {
  // The member keeps the port in mind while no one has it. An address of its own keeps other tests'
  // daemons from being given that port meanwhile.
  const std::string host = absl::StrFormat("127.1.%d.%d", getpid() / 250 % 250, 1 + getpid() % 250);
  RunningDaemon coordinator =
      StartDaemon({"--socket", socket_, "--listen", host + ":0", "--insecure"});
  const std::string address = coordinator.tcp_address;
  coordinator.process.reset();

  const RunningDaemon member = StartDaemon(
      {"--socket", folder_.Path("m"), "--listen=127.0.0.1:0", "--insecure", "--join", address});
  const Client client = Must(Client::Connect({.address = member.tcp_address}));
  EXPECT_THAT(Must(client.GetStatus()).coordinator_error(), HasSubstr(address));

  coordinator =
      StartDaemon({"--socket", socket_, "--listen", address, "--insecure", "--join", address});
  EXPECT_TRUE(StatusBecomes(client, [](auto& status) { return status.members_size() == 2; }));
  EXPECT_OK(client.JoinGroup("g", 0, 1));
}

TEST_F(FerrydTest, StopsIfTheClusterRefusesIt) {
  const auto join = [&](int node, const std::string& token) {
    return RunProgram({kDaemonProgram, "--socket", socket_, "--listen=127.0.0.1:0", "--token_file",
                       folder_.Write("token", token), "--join",
                       SharedCluster().tcp_addresses()[node]});
  };
  const Outcome wrong_token = join(0, "wrong");
  EXPECT_EQ(wrong_token.exit_code, 1);
  EXPECT_THAT(wrong_token.output, HasSubstr("the same --token_file"));
  EXPECT_THAT(join(1, SharedCluster().token()).output,
              HasSubstr("not the coordinator; join " + SharedCluster().tcp_addresses()[0]));
}

TEST_F(FerrydTest, KeepsDescriptorsForNewClients) {
  const RunningDaemon daemon = StartDaemon({"--socket", socket_});
  const rlimit limit = {64, 64};
  ASSERT_EQ(prlimit(daemon.process->pid(), RLIMIT_NOFILE, &limit, nullptr), 0);
  const Client greedy = Must(Client::Connect(local_));
  std::vector<absl::StatusOr<Tensor>> tensors;
  for (int i = 0; i < 64; ++i) tensors.push_back(greedy.Empty({4'200'000}, DType::kUInt8));
  EXPECT_THAT(tensors.back(),
              Fails(absl::StatusCode::kResourceExhausted, "48 descriptors", "ulimit -n"));
  EXPECT_OK(TryDaemon(local_));
  tensors.clear();
  EXPECT_OK(greedy.Empty({9'000'000}, DType::kUInt8));
}

TEST_F(FerrydTest, NamesABadFlagAndItsRemedy) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"--listen=127.0.0.1:0", "needs --token_file"},
      {"--listen=7070", "--listen: '7070' is not HOST:PORT"},
      {"--memory_limit=lots", "--memory_limit: 'lots' is not a size; write it like"},
      {"--threads=0", "--threads: '0' is not a number from 1"},
      {"--join=127.0.0.1:1", "need --listen"},
      {"--advertise=node0:7070", "with no port"},
      {"--peer_timeout=10", "--peer_timeout: '10' is not a positive time"},
      {"--bogus", "--bogus; see ferryd --help"},
  };
  for (const auto& [flag, message] : cases) {
    const Outcome outcome = RunProgram({kDaemonProgram, "--socket", socket_, flag});
    EXPECT_EQ(outcome.exit_code, 2) << flag;
    EXPECT_THAT(outcome.output, HasSubstr(message));
  }
}

}  // namespace
}  // namespace ferry
