// For a command that must remove an unfinished folder before it ends.
#pragma once

#include "core/status.h"

namespace ferry::cli {

// From now on, SIGINT, SIGTERM and SIGHUP are only noted. The same one again ends the process.
void DeferStopSignals();

// Cancelled if one has come.
absl::Status CheckStopSignals();

// Ends the process by that signal, since a shell stops only for that.
void ObeyStopSignals();

}  // namespace ferry::cli
