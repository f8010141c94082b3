#pragma once

#include <string>

#include "core/status.h"
#include "server/options.h"
#include "server/runtime/log.h"

namespace ferry::server {

struct Flags {
  ServerOptions server;
  Severity log_level = Severity::kInfo;
  LogFormat log_format = LogFormat::kText;
  absl::Duration grace_period = absl::Seconds(20);
  bool exit_with_stdin = false;
  absl::Duration exit_when_idle = absl::InfiniteDuration();
  bool detach = false;
  // If not empty, print this and exit: the user asked for help or the version.
  std::string text_to_show;
};

// Reads each flag from the command line, or else from FERRY_<NAME>.
absl::StatusOr<Flags> ParseFlags(int argc, const char* const* argv);

}  // namespace ferry::server
