#include "server/memory/host_memory.h"

#include <filesystem>

#include "gtest/gtest.h"
#include "tests/harness/program.h"

namespace ferry::server {
namespace {

std::optional<int64_t> LimitOf(const std::map<std::string, std::string>& files) {
  const ScratchFolder root;
  for (const auto& [path, text] : files) {
    std::filesystem::create_directories(std::filesystem::path(root.Path(path)).parent_path());
    root.Write(path, text);
  }
  return CgroupMemoryLimit(root.Path(""));
}

constexpr char kVersion2[] =
    "30 24 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n";

TEST(CgroupTest, TheTightestLimitAboveTheProcessCounts) {
  EXPECT_EQ(LimitOf({{"proc/self/mountinfo", kVersion2},
                     {"proc/self/cgroup", "0::/pods/a:b/daemon\n"},
                     {"sys/fs/cgroup/pods/memory.max", "9000\n"},
                     {"sys/fs/cgroup/pods/a:b/memory.max", "5000\n"},
                     {"sys/fs/cgroup/pods/a:b/daemon/memory.max", "max\n"},
                     {"sys/fs/cgroup/pods/other/memory.max", "1\n"}}),
            5000);
}

TEST(CgroupTest, AContainerHasItsOwnAtTheMountPoint) {
  EXPECT_EQ(LimitOf({{"proc/self/mountinfo", kVersion2},
                     {"proc/self/cgroup", "0::/\n"},
                     {"sys/fs/cgroup/memory.max", "7000\n"}}),
            7000);
  EXPECT_EQ(LimitOf({{"proc/self/mountinfo",
                      "40 36 0:35 /docker/x /cg/cpu ro - cgroup cgroup rw,cpu\n"
                      "41 36 0:36 /docker/x /cg/my\\040memory ro - cgroup cgroup rw,memory\n"},
                     {"proc/self/cgroup", "5:cpu:/\n4:memory:/docker/x\n"},
                     {"cg/cpu/memory.limit_in_bytes", "1\n"},
                     {"cg/my memory/memory.limit_in_bytes", "3000\n"}}),
            3000);
}

TEST(CgroupTest, ThereMayBeNone) {
  EXPECT_EQ(LimitOf({}), std::nullopt);
  EXPECT_EQ(LimitOf({{"proc/self/mountinfo", kVersion2}, {"proc/self/cgroup", "0::/a\n"}}),
            std::nullopt);
}

}  // namespace
}  // namespace ferry::server
