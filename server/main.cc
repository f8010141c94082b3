#include <poll.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "core/unique_fd.h"
#include "server/detach.h"
#include "server/flags.h"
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

void WaitForStop(int signals, const Flags& flags, Server& server) {
  std::array<pollfd, 2> watched = {
      {{.fd = signals, .events = POLLIN},
       {.fd = flags.exit_with_stdin ? STDIN_FILENO : -1, .events = POLLIN}}};
  while (true) {
    const absl::Duration left = server.RetireIfIdleFor(flags.exit_when_idle);
    if (left == absl::ZeroDuration()) return;
    const timespec timeout = absl::ToTimespec(std::min(left, absl::Hours(24)));
    if (ppoll(watched.data(), watched.size(), &timeout, nullptr) <= 0) continue;
    std::array<char, 256> ignored{};
    if (watched[0].revents != 0 || read(STDIN_FILENO, ignored.data(), ignored.size()) <= 0) return;
  }
}

absl::Status Run(int argc, const char* const* argv) {
  FERRY_ASSIGN_OR_RETURN(const Flags flags, ParseFlags(argc, argv));
  if (!flags.text_to_show.empty()) {
    absl::PrintF("%s", flags.text_to_show);
    return absl::OkStatus();
  }
  std::optional<Detacher> detacher;
  if (flags.detach) {
    FERRY_ASSIGN_OR_RETURN(detacher, Detacher::Fork());
  }
  SetLogLevel(flags.log_level);
  const UniqueFd signals = BlockStopSignals();
  if (!signals.valid()) return ErrnoError("signalfd");
  std::signal(SIGPIPE, SIG_IGN);  // Gloo writes to sockets without MSG_NOSIGNAL.
  std::signal(SIGXFSZ, SIG_IGN);  // A file that may grow no further is then an error.
  umask(S_IRWXG | S_IRWXO);       // The sockets are private from the moment they exist.
  RaiseDescriptorLimit();
  // NCCL would listen on a fixed port, unasked, where a trainer's own NCCL may want to.
  setenv("NCCL_RAS_ENABLE", "0", /*overwrite=*/0);
  // Before 2.23, NCCL would write to the tensors of this process's other GPUs, with no access to
  // them.
  setenv("NCCL_P2P_DIRECT_DISABLE", "1", /*overwrite=*/0);

  FERRY_ASSIGN_OR_RETURN(const std::unique_ptr<Server> server, Server::Start(flags.server));
  absl::PrintF("ferryd ready socket=%s listen=%s\n", flags.server.socket,
               server->listen_address() ? server->listen_address()->ToString() : "");
  std::fflush(stdout);
  if (detacher) FERRY_RETURN_IF_ERROR(detacher->Release(flags.server.socket));

  WaitForStop(signals.get(), flags, *server);
  LogInfo("shutting down");
  return absl::OkStatus();
}

}  // namespace
}  // namespace ferry::server

int main(int argc, char** argv) {
  const absl::Status status = ferry::server::Run(argc, argv);
  if (status.ok()) return 0;
  absl::FPrintF(stderr, "ferryd: %s\n", status.message());
  if (absl::IsAlreadyExists(status)) return ferry::kSocketInUseExitCode;
  return absl::IsInvalidArgument(status) ? 2 : 1;
}
