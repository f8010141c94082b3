// For a command that must remove an unfinished folder before it ends.
#pragma once

#include "core/status.h"

namespace ferry::cli {

// From now on, SIGINT, SIGTERM and SIGHUP are only recorded. Repeating a signal ends the process.
void DeferStopSignals();

// Cancelled if a stop signal has arrived.
absl::Status CheckStopSignals();

// Dies of the recorded signal, if any, since a shell script stops only if its child dies that way.
void ObeyStopSignals();

}  // namespace ferry::cli
