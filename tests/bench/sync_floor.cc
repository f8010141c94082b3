// The steps that a weight sync cannot avoid, with no daemon: the trainers' copy with its hashes,
// TCP over loopback if there are two nodes, and the readers' copy. Two threads share each step, as
// two ranks would, and all memory is on huge pages.
//
// usage: sync_floor NODES BYTES. For each line of input it syncs once, and prints the seconds.
#include <netinet/in.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <array>
#include <chrono>
#include <cstring>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

#include "core/limits.h"
#include "kernels/checksum/checksum.h"
#include "kernels/copy/copy.h"

namespace ferry {
namespace {

// Of a rank. A larger model goes through these again and again, since they exceed any cache.
constexpr int64_t kBufferBytes = 128 * kMiB;
constexpr int64_t kMessageBytes = 256 * kKiB;

void Require(bool holds, const char* what) {
  if (holds) return;
  std::perror(what);
  std::exit(1);
}

std::byte* NewBuffer(int value) {
  void* const data =
      mmap(nullptr, kBufferBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  Require(data != MAP_FAILED, "mmap");
  madvise(data, kBufferBytes, MADV_HUGEPAGE);
  return static_cast<std::byte*>(std::memset(data, value, kBufferBytes));
}

class Rank {
 public:
  Rank() {
    sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    auto* const any = reinterpret_cast<sockaddr*>(&address);
    socklen_t size = sizeof(address);
    const int listener = socket(AF_INET, SOCK_STREAM, 0);
    Require(bind(listener, any, size) == 0 && listen(listener, 1) == 0 &&
                getsockname(listener, any, &size) == 0 && connect(sender_, any, size) == 0,
            "connect");
    receiver_ = accept(listener, nullptr, nullptr);
  }

  void Sync(int64_t size, bool crosses_network) {
    for (int64_t at = 0; at < size; at += kStretchBytes) {
      CopyUnfenced({trainer_ + at, shard_ + at, kStretchBytes}, StoreHint::kStreaming);
      checksums_[at / kStretchBytes] = Checksum(trainer_ + at, kStretchBytes);
    }
    Fence(StoreHint::kStreaming);
    if (crosses_network) Transfer(size);
    CopyRuns({{crosses_network ? copy_ : shard_, engine_, size}}, StoreHint::kStreaming);
    Require(engine_[size - 1] == trainer_[size - 1], "the last byte");
  }

 private:
  void Transfer(int64_t size) {
    const std::jthread holder([&] { Require(send(sender_, shard_, size, 0) == size, "send"); });
    for (int64_t at = 0; at < size; at += kMessageBytes) {
      const int64_t length = std::min(kMessageBytes, size - at);
      Require(recv(receiver_, copy_ + at, length, MSG_WAITALL) == length, "recv");
      for (int64_t end = at + length, own = at; own < end; own += kStretchBytes) {
        Require(Checksum(copy_ + own, kStretchBytes) == checksums_[own / kStretchBytes], "a hash");
      }
    }
  }

  std::byte* const trainer_ = NewBuffer(1);
  std::byte* const shard_ = NewBuffer(0);
  std::byte* const copy_ = NewBuffer(0);
  std::byte* const engine_ = NewBuffer(0);
  std::vector<uint64_t> checksums_ = std::vector<uint64_t>(StretchCount(kBufferBytes));
  const int sender_ = socket(AF_INET, SOCK_STREAM, 0);
  int receiver_ = -1;
};

}  // namespace
}  // namespace ferry

int main(int argc, char** argv) {
  ferry::Require(argc == 3, "usage: sync_floor NODES BYTES");
  const bool crosses_network = std::stoi(argv[1]) > 1;
  const int64_t size = ferry::StretchCount(std::stoll(argv[2]) / 2) * ferry::kStretchBytes;
  std::array<ferry::Rank, 2> ranks;
  const auto sync = [&](ferry::Rank& rank) {
    for (int64_t left = size; left > 0; left -= ferry::kBufferBytes) {
      rank.Sync(std::min(left, ferry::kBufferBytes), crosses_network);
    }
  };
  for (std::string line; std::getline(std::cin, line);) {
    const auto start = std::chrono::steady_clock::now();
    {
      const std::jthread other([&] { sync(ranks[1]); });
      sync(ranks[0]);
    }
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    std::cout << took.count() << std::endl;
  }
}
