// The daemon's log, on standard error. Pass other people's text through Quote() first.
#pragma once

#include <initializer_list>
#include <utility>

#include "absl/strings/str_format.h"

namespace ferry::server {

enum class Severity { kDebug, kInfo, kWarning, kError };
enum class LogFormat { kText, kJson };

// Before any thread starts. Anything less severe than `level` is dropped.
void ConfigureLog(Severity level, LogFormat format, absl::string_view node_name);

bool IsLogged(Severity severity);

// The fields repeat what a program would pick from the message, so only JSON has them.
using LogFields = std::initializer_list<std::pair<const char*, absl::string_view>>;
void Log(Severity severity, absl::string_view message, LogFields fields = {});

template <typename... Args>
void LogInfo(const absl::FormatSpec<Args...>& format, const Args&... args) {
  Log(Severity::kInfo, absl::StrFormat(format, args...));
}

template <typename... Args>
void LogWarning(const absl::FormatSpec<Args...>& format, const Args&... args) {
  Log(Severity::kWarning, absl::StrFormat(format, args...));
}

}  // namespace ferry::server
