// Runs our programs as a user would.
#pragma once

#include <memory>
#include <ostream>
#include <string>
#include <vector>

#include "core/os/subprocess.h"

namespace ferry {

struct Outcome {
  int exit_code = 0;
  std::string output;  // Standard output and error together.
};

std::ostream& operator<<(std::ostream& stream, const Outcome& outcome);

Outcome RunProgram(std::vector<std::string> command, std::vector<std::string> environment = {});

// Runs the CLI, with ferryd on its PATH.
Outcome RunFerry(std::vector<std::string> arguments);

struct RunningDaemon {
  std::unique_ptr<Subprocess> process;
  std::string ready_line;
  std::string tcp_address;
};

// Returns once the daemon has said that it is ready.
RunningDaemon StartDaemon(std::vector<std::string> flags,
                          std::vector<std::string> environment = {});

// A folder whose path is short enough for sockets. It is removed with this object.
class ScratchFolder {
 public:
  ScratchFolder();
  ~ScratchFolder();

  std::string Path(const std::string& name) const { return path_ + "/" + name; }

  // Returns the file's path.
  std::string Write(const std::string& name, const std::string& bytes) const;

 private:
  std::string path_ = "/tmp/ferry-test-XXXXXX";
};

}  // namespace ferry
