#include <poll.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "core/os/unique_fd.h"
#include "server/process/advertised.h"
#include "server/process/detach.h"
#include "server/process/flags.h"
#include "server/process/systemd.h"
#include "server/runtime/log.h"
#include "server/server.h"

namespace ferry::server {
namespace {

// Before any thread starts, so that all inherit the mask.
UniqueFd BlockStopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return UniqueFd(signalfd(-1, &signals, SFD_CLOEXEC));
}

// Each arena holds a descriptor.
void RaiseDescriptorLimit() {
  rlimit limit = {};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

enum class Stop { kNot, kGently, kAtOnce };

Stop AwaitStop(int signals, const Flags& flags, absl::Duration longest) {
  std::array<pollfd, 2> watched = {
      {{.fd = signals, .events = POLLIN},
       {.fd = flags.exit_with_stdin ? STDIN_FILENO : -1, .events = POLLIN}}};
  const timespec timeout = absl::ToTimespec(std::min(longest, absl::Hours(24)));
  if (ppoll(watched.data(), watched.size(), &timeout, nullptr) <= 0) return Stop::kNot;
  if (signalfd_siginfo signal = {}; watched[0].revents != 0) {
    const bool is_term = read(signals, &signal, sizeof(signal)) > 0 && signal.ssi_signo == SIGTERM;
    return is_term ? Stop::kGently : Stop::kAtOnce;
  }
  std::array<char, 256> ignored{};
  return read(STDIN_FILENO, ignored.data(), ignored.size()) > 0 ? Stop::kNot : Stop::kAtOnce;
}

void Drain(int signals, const Flags& flags, Server& server) {
  const absl::Time deadline = absl::Now() + flags.grace_period;
  server.StartDraining();
  Log(Severity::kInfo, "draining for up to " + absl::FormatDuration(flags.grace_period),
      {{"event", "draining"}});
  while (!server.HasDrained()) {
    if (absl::Now() >= deadline) {
      return Log(Severity::kWarning, "--grace_period is over, so the work that is left fails",
                 {{"event", "grace_period_over"}});
    }
    if (AwaitStop(signals, flags, absl::Milliseconds(10)) != Stop::kNot) return;
  }
}

void ServeUntilStopped(int signals, const Flags& flags, Server& server) {
  Stop stop = Stop::kNot;
  while (stop == Stop::kNot) {
    const absl::Duration left = server.RetireIfIdleFor(flags.exit_when_idle);
    stop = left == absl::ZeroDuration() ? Stop::kAtOnce : AwaitStop(signals, flags, left);
  }
  NotifySystemd("STOPPING=1");
  if (stop == Stop::kGently) Drain(signals, flags, server);
}

absl::Status Run(int argc, const char* const* argv, LogFormat& log_format) {
  FERRY_ASSIGN_OR_RETURN(const Flags flags, ParseFlags(argc, argv));
  if (!flags.text_to_show.empty()) {
    absl::PrintF("%s", flags.text_to_show);
    return absl::OkStatus();
  }
  std::optional<Detacher> detacher;
  if (flags.detach) {
    FERRY_ASSIGN_OR_RETURN(detacher, Detacher::Fork());
  }
  log_format = flags.log_format;
  const std::string& name = flags.server.node_name;
  ConfigureLog(flags.log_level, log_format, name.empty() ? HostName() : name);
  const UniqueFd signals = BlockStopSignals();
  if (!signals.valid()) return ErrnoError("signalfd");
  std::signal(SIGPIPE, SIG_IGN);  // Gloo writes to sockets without MSG_NOSIGNAL.
  std::signal(SIGXFSZ, SIG_IGN);  // Exceeding the file size limit then fails the write.
  umask(S_IRWXG | S_IRWXO);       // The sockets are private from the moment they exist.
  RaiseDescriptorLimit();
  // Debian builds Abseil with this check on, which costs gRPC more with each open call.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  // NCCL's RAS service listens on a fixed port, which a trainer's own NCCL may need.
  setenv("NCCL_RAS_ENABLE", "0", /*overwrite=*/0);
  // Before 2.23, NCCL would write to the tensors of this process's other GPUs, with no access to
  // them.
  setenv("NCCL_P2P_DIRECT_DISABLE", "1", /*overwrite=*/0);

  FERRY_ASSIGN_OR_RETURN(const std::unique_ptr<Server> server, Server::Start(flags.server));
  absl::PrintF("ferryd ready socket=%s listen=%s\n", flags.server.socket,
               server->listen_address() ? server->listen_address()->ToString() : "");
  std::fflush(stdout);
  if (detacher) FERRY_RETURN_IF_ERROR(detacher->Release(flags.server.socket));

  NotifySystemd("READY=1");

  ServeUntilStopped(signals.get(), flags, *server);
  Log(Severity::kInfo, "shutting down", {{"event", "stopping"}});
  return absl::OkStatus();
}

}  // namespace
}  // namespace ferry::server

int main(int argc, char** argv) {
  using ferry::server::LogFormat;
  LogFormat log_format = LogFormat::kText;
  const absl::Status status = ferry::server::Run(argc, argv, log_format);
  if (status.ok()) return 0;
  if (log_format == LogFormat::kJson) {
    Log(ferry::server::Severity::kError, status.message(), {{"event", "start_failed"}});
  } else {
    absl::FPrintF(stderr, "ferryd: %s\n", status.message());
  }
  if (absl::IsAlreadyExists(status)) return ferry::kSocketInUseExitCode;
  return absl::IsInvalidArgument(status) ? 2 : 1;
}
