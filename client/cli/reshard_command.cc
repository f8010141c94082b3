#include <atomic>
#include <csignal>

#include "absl/time/clock.h"
#include "client/cli/commands.h"
#include "client/cli/progress_bar.h"
#include "core/text.h"
#include "model/reshard.h"

namespace ferry::cli {
namespace {

std::atomic<int> caught_signal = 0;

// So that the unfinished folder is removed. The same signal again ends the process at once.
void DeferSignals() {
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

absl::StatusOr<ReshardResult> ReshardWithBar(ReshardOptions options) {
  ProgressBar bar;
  options.progress = [&bar](int64_t written, int64_t total) {
    bar.Show(written, total);
    return caught_signal == 0 ? absl::OkStatus() : absl::CancelledError("stopped");
  };
  return Reshard(options);
}

}  // namespace

absl::Status RunReshard(const ReshardCommand& command) {
  ReshardOptions options = {
      .input = command.input, .output = command.output, .config = command.config};
  FERRY_ASSIGN_OR_RETURN(options.to, LayoutSpec::Parse(command.to));
  if (!command.from.empty()) {
    FERRY_ASSIGN_OR_RETURN(options.from, LayoutSpec::Parse(command.from));
  }
  DeferSignals();
  const absl::Time start = absl::Now();
  const absl::StatusOr<ReshardResult> result = ReshardWithBar(options);
  if (!result.ok() && caught_signal != 0)
    std::raise(caught_signal);  // A shell stops only for that.
  FERRY_RETURN_IF_ERROR(result.status());
  absl::PrintF("%s -> %s: %s in %d %s, in %.2f s\n", result->from.ToString(), options.to.ToString(),
               FormatSize(result->bytes), result->file_count,
               result->file_count == 1 ? "file" : "files",
               absl::ToDoubleSeconds(absl::Now() - start));
  return absl::OkStatus();
}

}  // namespace ferry::cli
