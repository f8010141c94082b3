#include "server/runtime/log.h"

#include "core/text.h"
#include "spdlog/logger.h"
#include "spdlog/sinks/stdout_sinks.h"

namespace ferry::server {
namespace {

spdlog::logger& Logger() {
  // Never destroyed: gRPC's threads may log while the process exits.
  static auto* const logger =
      new spdlog::logger("ferryd", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  return *logger;
}

spdlog::level::level_enum LevelOf(Severity severity) {
  return severity == Severity::kInfo ? spdlog::level::info : spdlog::level::warn;
}

}  // namespace

void SetLogLevel(Severity level) { Logger().set_level(LevelOf(level)); }

void WriteLog(Severity severity, absl::string_view message) {
  const std::string line = Printable(message, 4096);
  Logger().log(LevelOf(severity), spdlog::string_view_t(line));
}

}  // namespace ferry::server
