#include <algorithm>

#include "client/cli/any_daemon.h"
#include "client/cli/commands.h"
#include "core/text.h"
#include "core/wire.h"

namespace ferry::cli {
namespace {

absl::string_view NameOf(v1::Diagnosis::Level level) {
  if (level == v1::Diagnosis::LEVEL_OK) return "ok";
  return level == v1::Diagnosis::LEVEL_ABSENT ? "absent" : "PROBLEM";
}

// Of this user's daemon if that runs, since it may have other flags and libraries than a new one.
absl::StatusOr<v1::Diagnosis> Examine(const ConnectOptions& connect) {
  absl::StatusOr<Client> client = Client::Connect(connect);
  if (client.ok()) return client->Diagnose();
  if (!connect.address.empty() || !absl::IsUnavailable(client.status())) return client.status();
  FERRY_ASSIGN_OR_RETURN(const AnyDaemon daemon, AnyDaemon::Find(connect));
  FERRY_ASSIGN_OR_RETURN(const Client started, Client::Connect(daemon.connect));
  return started.Diagnose();
}

}  // namespace

absl::Status RunDoctor(const ConnectOptions& connect, bool json) {
  FERRY_ASSIGN_OR_RETURN(const v1::Diagnosis diagnosis, Examine(connect));
  if (json) {
    FERRY_ASSIGN_OR_RETURN(const std::string text, ToJson(diagnosis));
    absl::PrintF("%s\n", text);
  } else {
    for (const v1::Diagnosis::Finding& finding : diagnosis.findings()) {
      absl::PrintF("%-8s %-8s %s\n", NameOf(finding.level()), Printable(finding.subject(), 40),
                   Printable(finding.detail(), 2000));
    }
  }
  std::fflush(stdout);
  const auto problem_count = std::ranges::count(diagnosis.findings(), v1::Diagnosis::LEVEL_PROBLEM,
                                                &v1::Diagnosis::Finding::level);
  if (problem_count == 0) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrFormat("found %d problem%s", problem_count, problem_count == 1 ? "" : "s"));
}

}  // namespace ferry::cli
