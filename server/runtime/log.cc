#include "server/runtime/log.h"

#include <array>

#include "absl/time/clock.h"
#include "core/text.h"
#include "nlohmann/json.hpp"
#include "spdlog/logger.h"
#include "spdlog/sinks/stdout_sinks.h"

namespace ferry::server {
namespace {

constexpr size_t kLongestText = 4096;

struct Logger {
  spdlog::logger lines{"ferryd", std::make_shared<spdlog::sinks::stderr_sink_mt>()};
  LogFormat format = LogFormat::kText;
  std::string node_name;
};

Logger& TheLogger() {
  static auto* const logger = new Logger();  // Never destroyed: gRPC's threads may log at exit.
  return *logger;
}

spdlog::level::level_enum LevelOf(Severity severity) {
  using namespace spdlog::level;  // NOLINT(google-build-using-namespace)
  return std::array{debug, info, warn, err}[static_cast<int>(severity)];
}

std::string AsJson(Severity severity, const std::string& message, LogFields fields) {
  nlohmann::ordered_json entry = {
      {"time", absl::FormatTime("%Y-%m-%dT%H:%M:%E6SZ", absl::Now(), absl::UTCTimeZone())},
      {"level", spdlog::level::to_string_view(LevelOf(severity)).data()},
      {"node", TheLogger().node_name},
      {"message", message}};
  for (const auto& [key, value] : fields) entry[key] = Printable(value, kLongestText);
  return entry.dump();
}

}  // namespace

void ConfigureLog(Severity level, LogFormat format, absl::string_view node_name) {
  Logger& logger = TheLogger();
  logger.lines.set_level(LevelOf(level));
  logger.format = format;
  logger.node_name = Printable(node_name, kLongestText);
  if (format == LogFormat::kJson) logger.lines.set_pattern("%v");
}

bool IsLogged(Severity severity) { return TheLogger().lines.should_log(LevelOf(severity)); }

void Log(Severity severity, absl::string_view message, LogFields fields) {
  if (!IsLogged(severity)) return;
  std::string line = Printable(message, kLongestText);
  if (TheLogger().format == LogFormat::kJson) line = AsJson(severity, line, fields);
  TheLogger().lines.log(LevelOf(severity), spdlog::string_view_t(line));
}

}  // namespace ferry::server
