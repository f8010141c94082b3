#include "client/cpp/internal/memory/kept_arena.h"

#include <fcntl.h>
#include <sys/mman.h>

#include "core/limits.h"
#include "tests/harness/matchers.h"

namespace ferry::internal {
namespace {

TEST(KeptArenaTest, OnlyThePublisherWritesToASealedArenaAndOnlyWhileItIsOpen) {
  const UniqueFd fd(memfd_create("arena", MFD_ALLOW_SEALING));
  ASSERT_EQ(ftruncate(fd.get(), kMiB), 0);
  const auto publishers = Must(KeptArena::Map(fd, kMiB, /*for_writing=*/true));
  ASSERT_EQ(fcntl(fd.get(), F_ADD_SEALS, F_SEAL_FUTURE_WRITE), 0);
  const auto readers = Must(KeptArena::Map(fd, kMiB, /*for_writing=*/false));
  EXPECT_FALSE(KeptArena::Map(fd, kMiB, /*for_writing=*/true).ok());
  EXPECT_FALSE(readers->OpenForWriting().ok());

  const UniqueFd zeros(open("/dev/zero", O_RDONLY | O_CLOEXEC));
  for (const std::byte version : {std::byte{1}, std::byte{2}}) {
    auto writing = Must(publishers->OpenForWriting());
    publishers->data()[kMiB - 1] = version;
    writing = nullptr;
    EXPECT_EQ(read(zeros.get(), publishers->data(), 1), -1) << "a stray write";
    EXPECT_EQ(readers->data()[kMiB - 1], version);
  }
}

}  // namespace
}  // namespace ferry::internal
