#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>

#include "absl/strings/str_cat.h"
#include "core/address.h"
#include "server/diagnostics/findings.h"
#include "server/memory/host_memory.h"

namespace ferry::server {
namespace {

void ExamineSocket(const NodeSetup& setup, Findings& findings) {
  struct stat info = {};
  for (const std::string& path : {setup.socket, DescriptorSocketPath(setup.socket)}) {
    if (stat(path.c_str(), &info) == 0 && S_ISSOCK(info.st_mode)) continue;
    return findings.Problem("socket", Quote(path) +
                                          " has been removed; restart the daemon, with a --socket "
                                          "where nothing cleans up");
  }
  std::error_code ignored;
  const std::string folder = std::filesystem::absolute(setup.socket, ignored).parent_path();
  stat(folder.c_str(), &info);
  const bool group_enters =
      (info.st_mode & (info.st_gid == setup.socket_group ? S_IXGRP : S_IXOTH)) != 0;
  if (setup.socket_group && !group_enters) {
    return findings.Problem(
        "socket", absl::StrFormat("--socket_group %d cannot enter %s; give it that folder with "
                                  "chgrp, and chmod g+x",
                                  *setup.socket_group, Quote(folder)));
  }
  if ((info.st_mode & (S_IWOTH | S_ISVTX)) == S_IWOTH) {
    return findings.Warn("socket", "anyone can remove the sockets in " + Quote(folder) +
                                       "; take that right away with chmod o-w");
  }
  findings.Ok(
      "socket",
      absl::StrCat(Quote(setup.socket), " admits user ", geteuid(),
                   setup.socket_group ? absl::StrCat(" and group ", *setup.socket_group) : ""));
}

void ExamineDescriptors(Findings& findings) {
  constexpr rlim_t kEnough = 4096;
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  std::error_code ignored;
  const auto open = static_cast<rlim_t>(
      std::distance(std::filesystem::directory_iterator("/proc/self/fd", ignored), {}));
  const std::string use = absl::StrCat(open, " of ", limit.rlim_cur, " descriptors are open");
  if (limit.rlim_cur >= kEnough && open < limit.rlim_cur / 2) return findings.Ok("files", use);
  findings.Warn("files", use + ", and tensors, clients and links each need some; raise ulimit -n");
}

void ExamineMemory(const v1::NodeStatus::Memory& memory, Findings& findings) {
  const int64_t usable = UsableMemory();
  const std::string use = absl::StrFormat("%s used, of a --memory_limit of %s, and %s to be had",
                                          FormatSize(memory.used_bytes()),
                                          FormatSize(memory.limit_bytes()), FormatSize(usable));
  if (memory.limit_bytes() > usable) {
    return findings.Problem("memory", use + "; lower the limit, or the daemon may be killed");
  }
  if (memory.used_bytes() <= memory.limit_bytes() / 10 * 9) return findings.Ok("memory", use);
  findings.Warn("memory", use + "; raise the limit, or drop some weights");
}

void ExamineDisk(const std::string& state_dir, const v1::NodeStatus::Weights& weights,
                 Findings& findings) {
  for (const std::string& problem : weights.storage_problems()) findings.Problem("disk", problem);
  if (access(state_dir.c_str(), W_OK | X_OK) != 0) {
    return findings.Problem(
        "disk", absl::StrCat(ErrnoError("cannot write to " + Quote(state_dir)).message(),
                             "; check --state_dir"));
  }
  std::error_code ignored;
  const auto room = static_cast<int64_t>(std::filesystem::space(state_dir, ignored).available);
  const std::string use = absl::StrCat(Quote(state_dir), " has ", weights.stored_count(),
                                       " versions, and ", FormatSize(room), " free");
  if (room >= weights.shard_bytes()) return findings.Ok("disk", use);
  findings.Warn("disk", use + ", which is less than the shards in memory; make room");
}

}  // namespace

void ExamineHost(const NodeSetup& setup, const v1::NodeStatus& status, Findings& findings) {
  ExamineSocket(setup, findings);
  ExamineDescriptors(findings);
  ExamineMemory(status.memory(0), findings);
  if (!setup.state_dir.empty()) ExamineDisk(setup.state_dir, status.weights(), findings);
}

}  // namespace ferry::server
