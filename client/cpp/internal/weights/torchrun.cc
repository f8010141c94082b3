#include "client/cpp/internal/weights/torchrun.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <optional>
#include <set>
#include <sstream>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "client/cpp/internal/weights/launcher.h"
#include "client/cpp/internal/weights/tcp_store.h"
#include "core/mutex.h"
#include "core/os/secret.h"
#include "core/text.h"

namespace ferry::internal {
namespace {

// Empty if it cannot be read.
std::string ReadProc(const std::string& pid, const char* file) {
  std::ostringstream text;
  text << std::ifstream(absl::StrCat("/proc/", pid, "/", file)).rdbuf();
  return text.str();
}

struct Stat {
  std::string parent;
  int64_t start_ticks = 0;
  bool has_had_children = false;
};

// "PID (NAME) STATE PARENT ...". The name may hold spaces and parentheses. See proc(5).
std::optional<Stat> StatOf(const std::string& pid) {
  constexpr size_t kChildFaultsAfterName = 8;
  constexpr size_t kStartTimeAfterName = 19;
  const std::string line = ReadProc(pid, "stat");
  const std::vector<std::string> fields =
      absl::StrSplit(line.substr(line.rfind(')') + 1), ' ', absl::SkipEmpty());
  int64_t ticks = 0;
  if (fields.size() <= kStartTimeAfterName ||
      !absl::SimpleAtoi(fields[kStartTimeAfterName], &ticks)) {
    return std::nullopt;
  }
  return Stat{fields[1], ticks, fields[kChildFaultsAfterName] != "0"};
}

// An agent has PyTorch loaded. An orphan's parent is init or another reaper, which does not.
bool IsAgent(const std::string& pid) {
  const std::string maps = ReadProc(pid, "maps");
  return maps.empty() ? pid != "1" : absl::StrContains(maps, "libtorch");
}

// Whether the process has a connection to that port which the other end has closed. The lines of
// net/tcp are "SLOT LOCAL REMOTE:PORT STATE ...", in hexadecimal, with the socket's inode tenth.
bool HasLostConnection(const std::string& pid, int port) {
  constexpr absl::string_view kCloseWait = "08";
  std::set<std::filesystem::path> sockets;
  std::error_code unreadable;
  for (const auto& fd : std::filesystem::directory_iterator("/proc/" + pid + "/fd", unreadable)) {
    sockets.insert(std::filesystem::read_symlink(fd, unreadable));
  }
  const std::string table = ReadProc(pid, "net/tcp") + ReadProc(pid, "net/tcp6");
  for (const absl::string_view line : absl::StrSplit(table, '\n')) {
    const std::vector<std::string> fields = absl::StrSplit(line, ' ', absl::SkipEmpty());
    if (fields.size() > 9 && fields[2].ends_with(absl::StrFormat(":%04X", port)) &&
        fields[3] == kCloseWait && sockets.contains("socket:[" + fields[9] + "]")) {
      return true;
    }
  }
  return false;
}

int MasterPort() {
  int port = 0;
  return absl::SimpleAtoi(OwnVariable("MASTER_PORT"), &port) ? port : 0;
}

absl::Duration AgeOf(int64_t start_ticks) {
  timespec now = {};
  clock_gettime(CLOCK_BOOTTIME, &now);
  const absl::Duration start = absl::Seconds(start_ticks) / sysconf(_SC_CLK_TCK);
  return std::max(absl::DurationFromTimespec(now) - start, absl::ZeroDuration());
}

// The agent makes a folder for each worker.
bool HasAgent() {
  const std::filesystem::path error_file = OwnVariable("TORCHELASTIC_ERROR_FILE");
  std::error_code absent;
  return std::filesystem::is_directory(error_file.parent_path(), absent);
}

// A shell execs its last command, as in `train || train`, so that command inherits the shell's
// start time. If this process had children before this library loaded, count from the load.
const absl::Duration kEarliestStart =
    StatOf("self").value_or(Stat()).has_had_children ? AgeOf(0) : absl::ZeroDuration();

}  // namespace

absl::Duration AgeOfOwnProcess() {
  const std::optional<Stat> own = StatOf("self");
  return own ? std::min(AgeOf(own->start_ticks), AgeOf(0) - kEarliestStart) : absl::ZeroDuration();
}

const TorchrunWorker* TorchrunWorker::Own() {
  static const TorchrunWorker* const kOwn = Find();
  return kOwn;
}

const TorchrunWorker* TorchrunWorker::Find() {
  std::optional<Stat> worker = StatOf("self");
  if (!worker || OwnVariable("TORCHELASTIC_RUN_ID").empty() ||
      OwnVariable("GROUP_WORLD_SIZE") == "1") {
    return nullptr;
  }
  std::string pid = absl::StrCat(getpid());
  if (!HasAgent()) return new TorchrunWorker(pid, worker->start_ticks, "");
  // Only the worker's descendants have the path of its folder.
  const std::string mark =
      "TORCHELASTIC_ERROR_FILE=" + OwnVariable("TORCHELASTIC_ERROR_FILE") + '\0';
  while (absl::StrContains(ReadProc(worker->parent, "environ"), mark)) {
    const std::optional<Stat> parent = StatOf(worker->parent);
    if (!parent) break;
    pid = worker->parent;
    worker = parent;
  }
  return new TorchrunWorker(pid, worker->start_ticks, worker->parent);
}

absl::Duration TorchrunWorker::Age() const { return AgeOf(start_ticks_); }

bool TorchrunWorker::IsOrphaned() const {
  if (agent_pid_.empty()) return false;
  const std::optional<Stat> worker = StatOf(pid_);
  return !worker || worker->start_ticks != start_ticks_ || worker->parent != agent_pid_;
}

absl::Status TorchrunWorker::CheckNotOrphaned(int rank) const {
  static std::atomic<bool> has_passed = false;
  if (has_passed || agent_pid_.empty()) return absl::OkStatus();
  const bool has_agent = IsAgent(agent_pid_) && !IsOrphaned();
  if (has_agent && !HasLostConnection(agent_pid_, MasterPort())) {
    has_passed = true;
    return absl::OkStatus();
  }
  return MismatchError(
      absl::StrFormat("the torchrun agent that %s has ended, and a later launch may have the same "
                      "name; stop this process, or give run= a name that is new for each launch",
                      has_agent ? "hosted this job's store" : "started this process"),
      {rank});
}

absl::StatusOr<std::string> TorchrunWorker::NameOfStore() const {
  static auto* const kMutex = new Mutex();
  static auto* const kName ABSL_PT_GUARDED_BY(*kMutex) = new std::string();
  const MutexLock lock(*kMutex);
  if (!kName->empty() || agent_pid_.empty() ||
      OwnVariable("TORCHELASTIC_USE_AGENT_STORE") != "True") {
    return *kName;
  }
  const std::string host = OwnVariable("MASTER_ADDR");
  const absl::StatusOr<std::string> name =
      SetIfAbsent(host, MasterPort(), "/ferry/store", absl::StrFormat(" %016x", RandomId()));
  if (name.ok()) return *kName = *name;
  return absl::UnavailableError(absl::StrFormat(
      "cannot get this launch's name from torchrun's store at %s, port %d (%s); check that its "
      "agent runs, or give run= a name that is the same on all ranks and new for each launch",
      Quote(host), MasterPort(), name.status().message()));
}

}  // namespace ferry::internal
