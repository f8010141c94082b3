#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace ferry::server {

// The tightest memory limit of this process's cgroup and those above it, of version 1 or 2. `root`
// goes before every path.
std::optional<int64_t> CgroupMemoryLimit(const std::string& root = "");

// What this process may use without being killed: the host's memory, or its cgroup's limit.
int64_t UsableMemory();

}  // namespace ferry::server
