#pragma once

#include <cstdint>

#include "absl/time/time.h"

namespace ferry::cli {

// One line on standard error, if that is a terminal. It is erased when this object is destroyed.
class ProgressBar {
 public:
  ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ~ProgressBar();

  void Show(int64_t done_bytes, int64_t total_bytes);

 private:
  const bool is_terminal_;
  const absl::Time start_;
  absl::Time shown_ = absl::InfinitePast();
};

}  // namespace ferry::cli
