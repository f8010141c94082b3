// The daemon's log, on standard error. Pass other people's text through Quote() first.
#pragma once

#include "absl/strings/str_format.h"

namespace ferry::server {

enum class Severity { kInfo, kWarning };

// Anything less severe is dropped.
void SetLogLevel(Severity level);

void WriteLog(Severity severity, absl::string_view message);

template <typename... Args>
void LogInfo(const absl::FormatSpec<Args...>& format, const Args&... args) {
  WriteLog(Severity::kInfo, absl::StrFormat(format, args...));
}

template <typename... Args>
void LogWarning(const absl::FormatSpec<Args...>& format, const Args&... args) {
  WriteLog(Severity::kWarning, absl::StrFormat(format, args...));
}

}  // namespace ferry::server
