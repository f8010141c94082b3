#include "client/cli/stop_signals.h"

#include <atomic>
#include <csignal>

namespace ferry::cli {
namespace {

std::atomic<int> caught_signal = 0;

}  // namespace

void DeferStopSignals() {
  struct sigaction action = {};
  action.sa_handler = [](int signal) { caught_signal = signal; };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction former = {};
    sigaction(signal, nullptr, &former);
    if (former.sa_handler != SIG_IGN) sigaction(signal, &action, nullptr);  // As under nohup.
  }
  std::signal(SIGXFSZ, SIG_IGN);  // A write past ulimit -f is then an error like any other.
}

absl::Status CheckStopSignals() {
  return caught_signal == 0 ? absl::OkStatus() : absl::CancelledError("stopped");
}

void ObeyStopSignals() {
  if (caught_signal != 0) std::raise(caught_signal);
}

}  // namespace ferry::cli
