#include "core/os/subprocess.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "core/text.h"

namespace ferry {
namespace {

std::vector<char*> NullTerminated(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Subprocess>> Subprocess::Start(std::vector<std::string> arguments,
                                                              SubprocessOptions options) {
  // A socket and not a pipe, so that writing to a dead child can decline SIGPIPE.
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return ErrnoError("socketpair");
  }
  UniqueFd input(ends[0]);
  const UniqueFd child_input(ends[1]);
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return ErrnoError("pipe");
  UniqueFd output(ends[0]);
  const UniqueFd child_output(ends[1]);

  const auto name_of = [](absl::string_view entry) { return entry.substr(0, entry.find('=')); };
  for (const std::string& entry : options.environment)
    options.withheld.emplace_back(name_of(entry));
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (std::ranges::count(options.withheld, std::string(name_of(*entry))) == 0 &&
        (options.inherit_ferry_variables || !absl::StartsWith(*entry, "FERRY_"))) {
      options.environment.emplace_back(*entry);
    }
  }

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, child_input.get(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, child_output.get(), STDOUT_FILENO);
  if (options.capture_errors) {
    posix_spawn_file_actions_adddup2(&actions, child_output.get(), STDERR_FILENO);
  }
  pid_t pid = 0;
  const int error =
      posix_spawnp(&pid, arguments[0].c_str(), &actions, nullptr, NullTerminated(arguments).data(),
                   NullTerminated(options.environment).data());
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    errno = error;
    return ErrnoError(absl::StrCat("cannot start ", Quote(arguments[0])));
  }
  return std::unique_ptr<Subprocess>(new Subprocess(pid, std::move(input), std::move(output)));
}

Subprocess::Subprocess(pid_t pid, UniqueFd input, UniqueFd output)
    : pid_(pid), input_(std::move(input)), output_(std::move(output)) {}

Subprocess::~Subprocess() {
  if (getpid() != parent_) return;
  Signal(SIGKILL);
  Wait(absl::InfiniteFuture()).IgnoreError();
}

absl::Status Subprocess::WriteLine(absl::string_view line) {
  const std::string text = absl::StrCat(line, "\n");
  if (send(input_.get(), text.data(), text.size(), MSG_NOSIGNAL) != std::ssize(text)) {
    return ErrnoError(absl::StrCat("writing to process ", pid_));
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> Subprocess::ReadMore(absl::Time deadline) {
  while (true) {
    const absl::Duration left =
        std::clamp(deadline - absl::Now(), absl::ZeroDuration(), absl::Hours(1));
    pollfd readable = {.fd = output_.get(), .events = POLLIN};
    if (poll(&readable, 1, static_cast<int>(absl::ToInt64Milliseconds(left))) > 0) break;
    if (absl::Now() >= deadline) {
      return absl::DeadlineExceededError(absl::StrCat("process ", pid_, " did not answer in time"));
    }
  }
  std::array<char, 4096> buffer{};
  const ssize_t count = read(output_.get(), buffer.data(), buffer.size());
  if (count < 0) return ErrnoError(absl::StrCat("reading from process ", pid_));
  unread_.append(buffer.data(), count);
  return count > 0;
}

absl::StatusOr<std::string> Subprocess::ReadLine(absl::Time deadline) {
  while (!absl::StrContains(unread_, '\n')) {
    FERRY_ASSIGN_OR_RETURN(const bool more, ReadMore(deadline));
    if (!more) return absl::OutOfRangeError(absl::StrCat("process ", pid_, " has ended"));
  }
  std::string line = unread_.substr(0, unread_.find('\n'));
  unread_.erase(0, line.size() + 1);
  return line;
}

absl::StatusOr<std::string> Subprocess::ReadAll(absl::Time deadline) {
  for (bool more = true; more;) {
    FERRY_ASSIGN_OR_RETURN(more, ReadMore(deadline));
  }
  return std::exchange(unread_, {});
}

void Subprocess::Signal(int signal) const {
  if (!exit_code_) kill(pid_, signal);
}

absl::StatusOr<int> Subprocess::Wait(absl::Time deadline) {
  // Polls, because waitpid takes no deadline and not every kernel has pidfds.
  while (!exit_code_) {
    int state = 0;
    const pid_t reaped = waitpid(pid_, &state, WNOHANG);
    if (reaped < 0) return ErrnoError(absl::StrCat("waiting for process ", pid_));
    if (reaped > 0) {
      exit_code_ = WIFEXITED(state) ? WEXITSTATUS(state) : 128 + WTERMSIG(state);
    } else if (absl::Now() >= deadline) {
      return absl::DeadlineExceededError(absl::StrCat("process ", pid_, " did not exit in time"));
    } else {
      absl::SleepFor(absl::Milliseconds(2));
    }
  }
  return *exit_code_;
}

absl::StatusOr<std::string> OwnExecutable() {
  std::error_code error;
  const std::filesystem::path path = std::filesystem::read_symlink("/proc/self/exe", error);
  if (error) return absl::UnavailableError("cannot read /proc/self/exe: " + error.message());
  return path.string();
}

}  // namespace ferry
