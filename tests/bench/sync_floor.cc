// The steps that a weight sync cannot avoid, with no daemon: the trainers' copy with its hashes,
// TCP over loopback if there are two nodes, and the readers' copy. Two threads share each step, as
// two ranks would, and all memory is on huge pages.
//
// usage: sync_floor NODES BYTES [encrypted]. For each line of input it syncs once, and prints the
// seconds. With `encrypted`, TCP carries AES-128-GCM.
#include <netinet/in.h>
#include <openssl/evp.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <array>
#include <chrono>
#include <cstring>
#include <iostream>
#include <memory>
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

// Both ends count nonces, and the tag follows the message.
class Cipher {
 public:
  static constexpr int kTagBytes = 16;

  explicit Cipher(bool encrypts) : encrypts_(encrypts) {
    constexpr std::array<unsigned char, 16> kKey = {};
    EVP_CipherInit_ex2(context_.get(), EVP_aes_128_gcm(), kKey.data(), nullptr, encrypts, nullptr);
  }

  void Run(const std::byte* in, std::byte* out, int64_t size, std::byte* tag) {
    ++nonce_[0];
    int done = 0;
    EVP_CIPHER_CTX* const context = context_.get();
    EVP_CipherInit_ex2(context, nullptr, nullptr, reinterpret_cast<unsigned char*>(nonce_.data()),
                       encrypts_, nullptr);
    EVP_CipherUpdate(context, reinterpret_cast<unsigned char*>(out), &done,
                     reinterpret_cast<const unsigned char*>(in), static_cast<int>(size));
    if (!encrypts_) EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_AEAD_SET_TAG, kTagBytes, tag);
    Require(EVP_CipherFinal_ex(context, nullptr, &done) == 1, "AES-GCM");
    if (encrypts_) EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_AEAD_GET_TAG, kTagBytes, tag);
  }

 private:
  const bool encrypts_;
  std::array<uint32_t, 3> nonce_ = {};
  const std::shared_ptr<EVP_CIPHER_CTX> context_{EVP_CIPHER_CTX_new(), EVP_CIPHER_CTX_free};
};

class Rank {
 public:
  explicit Rank(bool encrypts) : encrypts_(encrypts) {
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
  void Send(int64_t size) {
    if (!encrypts_) return Require(send(sender_, shard_, size, 0) == size, "send");
    for (int64_t at = 0; at < size; at += kMessageBytes) {
      const int64_t length = std::min(kMessageBytes, size - at), whole = length + Cipher::kTagBytes;
      sealer_.Run(shard_ + at, outbox_.data(), length, &outbox_[length]);
      Require(send(sender_, outbox_.data(), whole, 0) == whole, "send");
    }
  }

  void Transfer(int64_t size) {
    const std::jthread holder([&] { Send(size); });
    for (int64_t at = 0; at < size; at += kMessageBytes) {
      const int64_t length = std::min(kMessageBytes, size - at);
      const int64_t expected = length + (encrypts_ ? Cipher::kTagBytes : 0);
      Require(recv(receiver_, encrypts_ ? inbox_.data() : copy_ + at, expected, MSG_WAITALL) ==
                  expected,
              "recv");
      if (encrypts_) opener_.Run(inbox_.data(), copy_ + at, length, &inbox_[length]);
      for (int64_t end = at + length, own = at; own < end; own += kStretchBytes) {
        Require(Checksum(copy_ + own, kStretchBytes) == checksums_[own / kStretchBytes], "a hash");
      }
    }
  }

  const bool encrypts_;
  Cipher sealer_{true}, opener_{false};
  std::vector<std::byte> outbox_{kMessageBytes + Cipher::kTagBytes}, inbox_ = outbox_;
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
  ferry::Require(argc == 3 || argc == 4, "usage: sync_floor NODES BYTES [encrypted]");
  const bool crosses_network = std::stoi(argv[1]) > 1;
  const int64_t size = ferry::StretchCount(std::stoll(argv[2]) / 2) * ferry::kStretchBytes;
  std::array ranks = {ferry::Rank(argc == 4), ferry::Rank(argc == 4)};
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
