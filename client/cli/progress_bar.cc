#include "client/cli/progress_bar.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "absl/time/clock.h"
#include "core/text.h"

namespace ferry::cli {
namespace {

constexpr char kEraseLine[] = "\r\x1b[K";

}  // namespace

ProgressBar::ProgressBar() : is_terminal_(isatty(STDERR_FILENO) == 1), start_(absl::Now()) {}

ProgressBar::~ProgressBar() {
  if (shown_ != absl::InfinitePast()) std::fputs(kEraseLine, stderr);
}

void ProgressBar::Show(int64_t done_bytes, int64_t total_bytes) {
  const absl::Time now = absl::Now();
  if (!is_terminal_ || (now - shown_ < absl::Milliseconds(100) && done_bytes < total_bytes)) return;
  shown_ = now;
  constexpr int kWidth = 24;
  const double share = static_cast<double>(done_bytes) / static_cast<double>(total_bytes);
  const double seconds = std::max(absl::ToDoubleSeconds(now - start_), 1e-3);
  absl::FPrintF(stderr, "%s[%-*s] %3d%% of %s, %s/s", kEraseLine, kWidth,
                std::string(static_cast<size_t>(share * kWidth), '#'),
                static_cast<int>(share * 100), FormatSize(total_bytes),
                FormatSize(static_cast<int64_t>(static_cast<double>(done_bytes) / seconds)));
}

}  // namespace ferry::cli
