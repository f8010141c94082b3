#include "client/cpp/local_cluster.h"

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cpp/internal/rpc/embedded_daemon.h"
#include "core/os/secret.h"

namespace ferry {
namespace {

constexpr absl::Duration kStartTimeout = absl::Seconds(30);
constexpr absl::Duration kStopTimeout = absl::Seconds(10);

}  // namespace

absl::StatusOr<std::unique_ptr<LocalCluster>> LocalCluster::Start(
    const LocalClusterOptions& options) {
  if (options.nodes < 1) {
    return InvalidArgument("nodes is %d; it must be at least 1", options.nodes);
  }
  std::unique_ptr<LocalCluster> cluster(new LocalCluster());
  FERRY_RETURN_IF_ERROR(cluster->CreateFolder());
  const std::string program =
      options.program.empty() ? internal::FindDaemonProgram() : options.program;
  for (int node = 0; node < options.nodes; ++node) {
    FERRY_RETURN_IF_ERROR(Annotate(cluster->AddNode(program, options),
                                   absl::StrCat("node ", node, " did not start")));
  }
  return cluster;
}

LocalCluster::~LocalCluster() {
  if (getpid() != owner_) return;
  // Stop the coordinator last, so that no other daemon sees it disappear.
  for (auto daemon = daemons_.rbegin(); daemon != daemons_.rend(); ++daemon) {
    (*daemon)->Signal(SIGINT);
    (*daemon)->Signal(SIGCONT);
    (*daemon)->Wait(absl::Now() + kStopTimeout).IgnoreError();
  }
  std::error_code ignored;
  if (!folder_.empty()) std::filesystem::remove_all(folder_, ignored);
}

std::vector<pid_t> LocalCluster::pids() const {
  std::vector<pid_t> pids;
  for (const auto& daemon : daemons_) pids.push_back(daemon->pid());
  return pids;
}

absl::Status LocalCluster::CreateFolder() {
  // Not under $TMPDIR, which is often too long for a socket's path.
  std::string folder = "/tmp/ferry-cluster-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) return ErrnoError("cannot create a folder in /tmp");
  folder_ = folder;
  token_ = RandomSecret();
  if (!(std::ofstream(folder_ + "/token") << token_ << std::flush)) {
    return ErrnoError("cannot write " + folder_ + "/token");
  }
  return absl::OkStatus();
}

absl::Status LocalCluster::AddNode(const std::string& program, const LocalClusterOptions& cluster) {
  const std::string name = absl::StrCat("node", daemons_.size());
  const std::string socket = absl::StrCat(folder_, "/", name, ".sock");
  // As variables, so that `flags` can override them.
  SubprocessOptions options = {.environment = {
                                   "FERRY_SOCKET=" + socket,
                                   "FERRY_NODE_NAME=" + name,
                                   "FERRY_LOG_LEVEL=warning",
                                   "FERRY_LISTEN=127.0.0.1:0",
                                   "FERRY_TOKEN_FILE=" + folder_ + "/token",
                               }};
  if (!daemons_.empty()) options.environment.push_back("FERRY_JOIN=" + tcp_addresses_[0]);
  if (cluster.environment) {
    const std::vector<std::string> own = cluster.environment(static_cast<int>(daemons_.size()));
    options.environment.insert(options.environment.begin(), own.begin(), own.end());
  }
  std::vector<std::string> command = {program, "--exit_with_stdin"};
  command.insert(command.end(), cluster.flags.begin(), cluster.flags.end());

  FERRY_ASSIGN_OR_RETURN(std::unique_ptr<Subprocess> daemon, Subprocess::Start(command, options));
  FERRY_ASSIGN_OR_RETURN(const std::string ready, daemon->ReadLine(absl::Now() + kStartTimeout));
  daemons_.push_back(std::move(daemon));
  addresses_.push_back("unix:" + socket);
  tcp_addresses_.push_back(ready.substr(ready.rfind('=') + 1));
  return absl::OkStatus();
}

}  // namespace ferry
