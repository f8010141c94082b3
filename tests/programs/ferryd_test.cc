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

TEST_F(FerrydTest, RefusesASecondDaemonOnItsSocketOrPort) {
  const RunningDaemon first =
      StartDaemon({"--socket", socket_, "--listen=127.0.0.1:0", "--insecure"});

  const Outcome same_socket = RunProgram({kDaemonProgram, "--socket", socket_});
  EXPECT_EQ(same_socket.exit_code, 1);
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
  EXPECT_OK(TryDaemon(local_));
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

TEST_F(FerrydTest, NamesABadFlagAndItsRemedy) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"--listen=127.0.0.1:0", "needs --token_file"},
      {"--listen=7070", "--listen: '7070' is not HOST:PORT"},
      {"--memory_limit=lots", "--memory_limit: 'lots' is not a size; write it like"},
      {"--threads=0", "--threads: '0' is not a number from 1"},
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
