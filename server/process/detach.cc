#include "server/process/detach.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>

#include "core/text.h"

namespace ferry::server {

absl::StatusOr<Detacher> Detacher::Fork() {
  closefrom(STDERR_FILENO + 1);  // The caller's sockets and pipes must close when it closes them.
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return ErrnoError("pipe");
  const UniqueFd wait_end(ends[0]);
  UniqueFd ready(ends[1]);
  const pid_t child = fork();
  if (child < 0) return ErrnoError("fork");
  if (child == 0) {
    setsid();  // Or the Ctrl-C that ends one job would end every job's daemon.
    return Detacher(std::move(ready));
  }

  ready = {};
  if (char byte = 0; read(wait_end.get(), &byte, 1) == 1) _exit(0);
  int state = 0;
  _exit(waitpid(child, &state, 0) == child && WIFEXITED(state) ? WEXITSTATUS(state) : 1);
}

absl::Status Detacher::Release(const std::string& socket_path) {
  const std::string log_path = socket_path + ".log";
  const UniqueFd log(open(log_path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_NOFOLLOW, 0600));
  if (!log.valid()) return ErrnoError("cannot open " + Quote(log_path));
  const UniqueFd nothing(open("/dev/null", O_RDWR));
  // Keep the working directory if the socket's path is relative, to unlink the socket at exit.
  if (!nothing.valid() || (socket_path.starts_with('/') && chdir("/") != 0) ||
      dup2(nothing.get(), STDIN_FILENO) < 0 || dup2(nothing.get(), STDOUT_FILENO) < 0 ||
      dup2(log.get(), STDERR_FILENO) < 0) {
    return ErrnoError("cannot detach");
  }
  // Ignore a failed write: even if the parent was killed, other clients may want the daemon.
  [[maybe_unused]] const ssize_t told = write(ready_.get(), "", 1);
  ready_ = {};
  return absl::OkStatus();
}

}  // namespace ferry::server
