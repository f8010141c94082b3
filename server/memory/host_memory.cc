#include "server/memory/host_memory.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <vector>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace ferry::server {
namespace {

using Words = std::vector<std::string>;

bool ListsMemory(absl::string_view commas) {
  return std::ranges::count(Words(absl::StrSplit(commas, ',')), "memory") > 0;
}

// This process's cgroup in one hierarchy, from lines like "4:memory:/job" and "0::/job".
std::optional<std::string> OwnCgroup(const std::string& root, bool is_version_2) {
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const Words fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    if (is_version_2 ? fields[1].empty() : ListsMemory(fields[1])) return fields[2];
  }
  return std::nullopt;
}

std::string Unescape(const std::string& path) {
  return absl::StrReplaceAll(path, {{"\\040", " "}, {"\\134", "\\"}});
}

}  // namespace

std::optional<int64_t> CgroupMemoryLimit(const std::string& root) {
  std::optional<int64_t> tightest;
  std::ifstream mounts(root + "/proc/self/mountinfo");
  // "ID PARENT DEVICE ROOT MOUNT_POINT ... - TYPE SOURCE OPTIONS"
  for (std::string line; std::getline(mounts, line);) {
    const Words fields = absl::StrSplit(line, ' ');
    if (fields.size() < 9) continue;
    const std::string& type = fields[fields.size() - 3];
    if (type != "cgroup2" && !(type == "cgroup" && ListsMemory(fields.back()))) continue;
    const std::optional<std::string> own = OwnCgroup(root, type == "cgroup2");
    if (!own) continue;
    // A container often has only its own part of the tree mounted.
    absl::string_view below = *own;
    if (fields[3] != "/" && !absl::ConsumePrefix(&below, Unescape(fields[3]))) below = "";
    std::string folder = root + Unescape(fields[4]);
    for (const absl::string_view name : absl::StrSplit(below, '/')) {
      folder.append(name.data(), name.size()) += '/';
      std::ifstream file(folder + (type == "cgroup2" ? "memory.max" : "memory.limit_in_bytes"));
      if (int64_t limit = 0; file >> limit) tightest = std::min(limit, tightest.value_or(limit));
    }
  }
  return tightest;
}

int64_t UsableMemory() {
  const int64_t physical = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return std::min(physical, CgroupMemoryLimit().value_or(physical));
}

}  // namespace ferry::server
