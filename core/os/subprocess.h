#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "core/os/unique_fd.h"
#include "core/status.h"

namespace ferry {

struct SubprocessOptions {
  // Send the child's standard error to its standard output. Otherwise it shares ours.
  bool capture_errors = false;
  // "NAME=value" entries to add. It inherits the rest, except FERRY_* variables, which would
  // override the defaults that the caller relies on.
  std::vector<std::string> environment;
  bool inherit_ferry_variables = false;
  // Further names not to inherit.
  std::vector<std::string> withheld;
};

// A child process whose standard input and output are ours to write and read. It is killed when
// this object is destroyed, except in a fork of its parent. Use it from one thread at a time.
class Subprocess {
 public:
  // No shell is involved. A program name without a slash is looked up on PATH.
  static absl::StatusOr<std::unique_ptr<Subprocess>> Start(std::vector<std::string> arguments,
                                                           SubprocessOptions options = {});
  ~Subprocess();

  pid_t pid() const { return pid_; }

  absl::Status WriteLine(absl::string_view line);

  // The next line without its end. OutOfRange once the output has ended.
  absl::StatusOr<std::string> ReadLine(absl::Time deadline);

  // Everything up to the end of the output.
  absl::StatusOr<std::string> ReadAll(absl::Time deadline);

  // Does nothing once the child has been reaped.
  void Signal(int signal) const;

  // The exit code, or 128 plus the signal that ended it.
  absl::StatusOr<int> Wait(absl::Time deadline);

 private:
  Subprocess(pid_t pid, UniqueFd input, UniqueFd output);

  // Appends to `unread_`. False at the end of the output.
  absl::StatusOr<bool> ReadMore(absl::Time deadline);

  const pid_t parent_ = getpid();
  const pid_t pid_;
  UniqueFd input_;
  UniqueFd output_;
  std::string unread_;
  std::optional<int> exit_code_;
};

// The path of the running program.
absl::StatusOr<std::string> OwnExecutable();

}  // namespace ferry
