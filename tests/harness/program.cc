#include "tests/harness/program.h"

#include <filesystem>
#include <fstream>

#include "tests/harness/cluster.h"
#include "tests/harness/matchers.h"

namespace ferry {

std::ostream& operator<<(std::ostream& stream, const Outcome& outcome) {
  return stream << "exit code " << outcome.exit_code << ", output:\n" << outcome.output;
}

Outcome RunProgram(std::vector<std::string> command, std::vector<std::string> environment) {
  const auto process = Must(Subprocess::Start(
      std::move(command), {.capture_errors = true, .environment = std::move(environment)}));
  std::string output = Must(process->ReadAll(Deadline()));
  return {Must(process->Wait(Deadline())), std::move(output)};
}

Outcome RunFerry(std::vector<std::string> arguments) {
  const std::string program = "client/cli/ferry";
  arguments.insert(arguments.begin(), program);
  const std::string folder = std::filesystem::absolute(kDaemonProgram).parent_path();
  return RunProgram(std::move(arguments), {"PATH=" + folder + ":/usr/bin:/bin"});
}

RunningDaemon StartDaemon(std::vector<std::string> flags, std::vector<std::string> environment) {
  flags.insert(flags.begin(), {kDaemonProgram, "--exit_with_stdin"});
  auto process = Must(Subprocess::Start(
      std::move(flags), {.environment = WithLinkVariables(std::move(environment))}));
  const std::string ready = Must(process->ReadLine(Deadline()));
  return {std::move(process), ready, ready.substr(ready.rfind('=') + 1)};
}

ScratchFolder::ScratchFolder() {
  if (mkdtemp(path_.data()) == nullptr) Must(ErrnoError("mkdtemp"));
}

ScratchFolder::~ScratchFolder() { std::filesystem::remove_all(path_); }

std::string ScratchFolder::Write(const std::string& name, const std::string& bytes) const {
  std::ofstream(Path(name), std::ios::binary) << bytes;
  return Path(name);
}

}  // namespace ferry
