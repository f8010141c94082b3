#include "absl/time/clock.h"
#include "client/cli/commands.h"
#include "client/cli/counted.h"
#include "client/cli/progress_bar.h"
#include "client/cli/stop_signals.h"
#include "core/text.h"
#include "model/names.h"
#include "model/reshard.h"

namespace ferry::cli {
namespace {

absl::StatusOr<ReshardResult> ReshardWithBar(ReshardOptions options) {
  ProgressBar bar;
  options.progress = [&bar](int64_t written, int64_t total) {
    bar.Show(written, total);
    return CheckStopSignals();
  };
  return Reshard(options);
}

}  // namespace

absl::Status RunReshard(const ReshardCommand& command) {
  ReshardOptions options = {.input = command.input,
                            .output = command.output,
                            .config = command.config,
                            .ignore = command.ignore};
  FERRY_ASSIGN_OR_RETURN(options.to, LayoutSpec::Parse(command.to));
  if (!command.from.empty()) {
    FERRY_ASSIGN_OR_RETURN(options.from, LayoutSpec::Parse(command.from));
  }
  DeferStopSignals();
  const absl::Time start = absl::Now();
  const absl::StatusOr<ReshardResult> result = ReshardWithBar(options);
  if (!result.ok()) ObeyStopSignals();
  FERRY_RETURN_IF_ERROR(result.status());
  absl::PrintF("%s -> %s: %s in %s, in %.2f s\n", Printable(result->from.ToString(), 200),
               Printable(options.to.ToString(), 200), FormatSize(result->bytes),
               Counted(result->file_count, "file"), absl::ToDoubleSeconds(absl::Now() - start));
  if (!result->derived_tensors.empty()) {
    absl::PrintF("left out, since they are no weights: %s\n", ListNames(result->derived_tensors));
  }
  for (const std::string& name : result->other_files) absl::PrintF("not copied: %s\n", Quote(name));
  return absl::OkStatus();
}

}  // namespace ferry::cli
