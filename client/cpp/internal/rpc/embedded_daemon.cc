#include "client/cpp/internal/rpc/embedded_daemon.h"

#include <sys/socket.h>

#include <cstdlib>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/time/clock.h"
#include "core/address.h"
#include "core/os/subprocess.h"
#include "core/os/unix_socket.h"
#include "core/text.h"

namespace ferry::internal {

std::string FindDaemonProgram() {
  if (const absl::StatusOr<std::string> self = OwnExecutable(); self.ok()) {
    std::string beside = std::filesystem::path(*self).replace_filename("ferryd");
    if (access(beside.c_str(), X_OK) == 0) return beside;
  }
  return "ferryd";
}

absl::Status EnsureDaemon(const std::string& socket_path, const std::string& program,
                          const std::vector<std::string>& environment) {
  if (ConnectUnix(socket_path, SOCK_STREAM, absl::Seconds(1)).ok()) return absl::OkStatus();
  std::vector<std::string> command = {program.empty() ? FindDaemonProgram() : program, "--detach",
                                      "--socket=" + socket_path};
  // Long enough to span a job's restart, or the pause between two scripts.
  if (std::getenv("FERRY_EXIT_WHEN_IDLE") == nullptr) command.push_back("--exit_when_idle=60s");

  const auto failure = [&](absl::string_view cause) {
    return absl::UnavailableError(absl::StrFormat(
        "no daemon runs at %s, and starting one failed (%s); mend that, or set FERRY_ADDRESS to a "
        "daemon that runs",
        Quote(socket_path), Printable(absl::StripAsciiWhitespace(cause), 1000)));
  };
  // Withhold CUDA_VISIBLE_DEVICES: the daemon serves all the user's trainers, whatever their GPUs.
  const auto launcher = Subprocess::Start(command, {.capture_errors = true,
                                                    .environment = environment,
                                                    .inherit_ferry_variables = true,
                                                    .withheld = {"CUDA_VISIBLE_DEVICES"}});
  if (!launcher.ok()) return failure(launcher.status().message());
  const absl::Time deadline = absl::Now() + absl::Seconds(30);
  const absl::StatusOr<std::string> output = (*launcher)->ReadAll(deadline);
  if (!output.ok()) return failure(output.status().message());
  // A program that ignores SIGCHLD gets no exit code.
  const int exit_code = (*launcher)->Wait(deadline).value_or(0);
  return exit_code == 0 || exit_code == kSocketInUseExitCode ? absl::OkStatus() : failure(*output);
}

}  // namespace ferry::internal
