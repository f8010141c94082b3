#include "client/cpp/internal/weights/own_process.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "client/cpp/internal/weights/launcher.h"
#include "kernels/checksum/checksum.h"

namespace ferry::internal {
namespace {

// Empty if it cannot be read.
std::string ReadProc(const std::string& pid, const char* file) {
  std::ostringstream text;
  text << std::ifstream(absl::StrCat("/proc/", pid, "/", file)).rdbuf();
  return text.str();
}

struct Stat {
  absl::Duration Age() const {
    timespec now = {};
    clock_gettime(CLOCK_BOOTTIME, &now);
    const absl::Duration start = absl::Seconds(start_ticks) / sysconf(_SC_CLK_TCK);
    return std::max(absl::DurationFromTimespec(now) - start, absl::ZeroDuration());
  }

  std::string parent;
  int64_t start_ticks = 0;
};

// "PID (NAME) STATE PARENT ...". The name may hold spaces and parentheses. See proc(5).
std::optional<Stat> StatOf(const std::string& pid) {
  constexpr size_t kStartTimeAfterName = 19;
  const std::string line = ReadProc(pid, "stat");
  const std::vector<std::string> fields =
      absl::StrSplit(line.substr(line.rfind(')') + 1), ' ', absl::SkipEmpty());
  int64_t ticks = 0;
  if (fields.size() <= kStartTimeAfterName ||
      !absl::SimpleAtoi(fields[kStartTimeAfterName], &ticks)) {
    return std::nullopt;
  }
  return Stat{fields[1], ticks};
}

}  // namespace

std::optional<Process> OwnProcess() {
  const std::optional<Stat> stat = StatOf("self");
  if (!stat) return std::nullopt;
  const std::string name = absl::StrCat(OwnHost(), " ", getpid(), " ", stat->start_ticks);
  return Process{ChecksumOfText(name), stat->Age()};
}

std::optional<TorchrunWorker> OwnTorchrunWorker() {
  std::optional<Stat> worker = StatOf("self");
  if (!worker || OwnVariable("TORCHELASTIC_RUN_ID").empty() ||
      OwnVariable("GROUP_WORLD_SIZE") == "1") {
    return std::nullopt;
  }
  // The agent makes a folder for each worker, and only that worker's descendants have its path.
  const std::filesystem::path error_file = OwnVariable("TORCHELASTIC_ERROR_FILE");
  std::error_code absent;
  if (!std::filesystem::is_directory(error_file.parent_path(), absent)) {
    return TorchrunWorker{worker->Age()};
  }
  const std::string mark = absl::StrCat("TORCHELASTIC_ERROR_FILE=", error_file.string()) + '\0';
  while (absl::StrContains(ReadProc(worker->parent, "environ"), mark)) {
    const std::optional<Stat> parent = StatOf(worker->parent);
    if (!parent) break;
    worker = parent;
  }
  return TorchrunWorker{worker->Age(), worker->parent};
}

// Any agent has PyTorch loaded. An orphan has passed to init, or to another such reaper.
bool TorchrunWorker::HasLostItsAgent() const {
  if (parent_pid.empty()) return false;
  const std::string maps = ReadProc(parent_pid, "maps");
  return maps.empty() ? parent_pid == "1" : !absl::StrContains(maps, "libtorch");
}

}  // namespace ferry::internal
