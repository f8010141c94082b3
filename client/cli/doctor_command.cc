#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "client/cli/any_daemon.h"
#include "client/cli/commands.h"
#include "client/cli/counted.h"
#include "core/address.h"
#include "core/os/unix_socket.h"
#include "core/text.h"
#include "core/wire.h"

namespace ferry::cli {
namespace {

absl::string_view NameOf(v1::Diagnosis::Level level) {
  if (level == v1::Diagnosis::LEVEL_OK) return "ok";
  if (level == v1::Diagnosis::LEVEL_WARNING) return "warning";
  return level == v1::Diagnosis::LEVEL_ABSENT ? "absent" : "PROBLEM";
}

// What is wrong with the socket file, or empty. gRPC does not tell these cases apart.
std::string ExplainSocket(const std::string& path) {
  struct stat info = {};
  if (stat(path.c_str(), &info) != 0) {
    return errno == EACCES
               ? absl::StrFormat(
                     "user %d may not enter the folder of %s; join the daemon's --socket_group",
                     geteuid(), Quote(path))
               : Quote(path) + " does not exist; start ferryd, or mount its socket's folder";
  }
  if (!S_ISSOCK(info.st_mode)) return Quote(path) + " is no socket; give the daemon's --socket";
  if (access(path.c_str(), W_OK) != 0) {
    return absl::StrFormat(
        "%s is for user %d and group %d, with mode %o, and this is user %d; join the daemon's "
        "--socket_group",
        Quote(path), info.st_uid, info.st_gid, info.st_mode & 0777, geteuid());
  }
  if (!ConnectUnix(path, SOCK_STREAM, absl::Seconds(2)).ok()) {
    return Quote(path) + " was left by a daemon that has died; start ferryd again";
  }
  if (access(DescriptorSocketPath(path).c_str(), F_OK) == 0) return "";
  return Quote(DescriptorSocketPath(path)) + " does not exist; mount the socket's whole folder";
}

void AddFinding(v1::Diagnosis& diagnosis, const char* subject, v1::Diagnosis::Level level,
                const std::string& detail) {
  v1::Diagnosis::Finding& finding = *diagnosis.add_findings();
  finding.set_subject(subject);
  finding.set_level(level);
  finding.set_detail(Printable(detail, 2000));
}

// What a daemon would find here, apart from how it is reached.
absl::StatusOr<v1::Diagnosis> ExamineWithNewDaemon(const ConnectOptions& connect) {
  FERRY_ASSIGN_OR_RETURN(const AnyDaemon daemon, AnyDaemon::Find(connect));
  FERRY_ASSIGN_OR_RETURN(const Client client, Client::Connect(daemon.connect));
  FERRY_ASSIGN_OR_RETURN(v1::Diagnosis diagnosis, client.Diagnose());
  auto& findings = *diagnosis.mutable_findings();
  const auto is_its_own = [](const v1::Diagnosis::Finding& finding) {
    return finding.subject() == "socket" || finding.subject() == "tcp" ||
           finding.subject() == "cluster";
  };
  findings.erase(std::remove_if(findings.begin(), findings.end(), is_its_own), findings.end());
  return diagnosis;
}

// Prefers this user's running daemon, whose flags and libraries may differ from a new daemon's.
absl::StatusOr<v1::Diagnosis> Examine(const ConnectOptions& connect) {
  const absl::StatusOr<Client> client = Client::Connect(connect);
  if (client.ok()) return client->Diagnose();
  if (absl::IsInvalidArgument(client.status())) return client.status();
  const char* const own_socket = std::getenv("FERRY_SOCKET");
  const std::string address =
      !connect.address.empty()
          ? connect.address
          : "unix:" + (own_socket != nullptr ? own_socket : DefaultSocketPath());
  const bool is_local = address.starts_with("unix:");
  const std::string path = is_local ? address.substr(address.find(':') + 1) : "";
  const bool none_runs =
      connect.address.empty() && access(path.c_str(), F_OK) != 0 && errno == ENOENT;
  std::string cause = is_local ? ExplainSocket(path) : "";
  if (cause.empty()) cause = std::string(client.status().message());

  v1::Diagnosis diagnosis;
  if (none_runs) {
    FERRY_ASSIGN_OR_RETURN(diagnosis, ExamineWithNewDaemon(connect));
    cause += ". No daemon runs, so the other findings are of one started for this check";
  }
  AddFinding(diagnosis, is_local ? "socket" : "tcp",
             none_runs ? v1::Diagnosis::LEVEL_ABSENT : v1::Diagnosis::LEVEL_PROBLEM, cause);
  return diagnosis;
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
  return absl::UnavailableError("found " + Counted(problem_count, "problem"));
}

}  // namespace ferry::cli
