#include "server/runtime/log.h"

#include "core/text.h"
#include "spdlog/logger.h"
#include "spdlog/sinks/stdout_sinks.h"

namespace ferry::server {

void WriteLog(Severity severity, absl::string_view message) {
  // Never destroyed: gRPC's threads may log while the process exits.
  static auto* const logger =
      new spdlog::logger("ferryd", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  const std::string line = Printable(message, 4096);
  logger->log(severity == Severity::kInfo ? spdlog::level::info : spdlog::level::warn,
              spdlog::string_view_t(line));
}

}  // namespace ferry::server
