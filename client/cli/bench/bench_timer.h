#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/status.h"

namespace ferry::cli {

double Median(std::vector<double> values);

struct Memcpy {
  const std::byte* from;
  std::byte* to;
  int64_t size;
};

// Times ops beside memcpy, and prints a row for each.
class BenchTimer {
 public:
  BenchTimer(int thread_count, int repeats) : thread_count_(thread_count), repeats_(repeats) {}

  void PrintHeader() const;

  // Runs `op` and `baseline` by turns, so that both meet the same machine. Then it runs `op` once
  // more, after `clear`, and prints the medians only if `check` passes.
  struct Row {
    std::string op;
    std::string variant;
    std::vector<Memcpy> baseline;
  };
  absl::Status Measure(const Row& row, absl::FunctionRef<absl::Status()> op,
                       absl::FunctionRef<void()> clear,
                       absl::FunctionRef<absl::Status()> check) const;

 private:
  double TimeCopies(const std::vector<Memcpy>& copies) const;

  int thread_count_;
  int repeats_;
};

}  // namespace ferry::cli
