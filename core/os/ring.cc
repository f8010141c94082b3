#include "core/os/ring.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <array>
#include <atomic>
#include <cerrno>

#include "core/text.h"

namespace ferry {
namespace {

constexpr uint32_t kCapacity = 1 << 16;
constexpr char kBell = '!';
constexpr char kPing = '?';

// Ignores a full socket: the packets already in it will wake the other end.
void Send(int socket, char packet) { send(socket, &packet, 1, MSG_DONTWAIT | MSG_NOSIGNAL); }

bool Lower(std::atomic<uint32_t>& flag) { return flag != 0 && flag.exchange(0) != 0; }

}  // namespace

// No wake-up is lost: a sleeper sets its flag and then reads the other end's count, while that end
// advances its count and then reads the flag. All are seq_cst, so at least one sees the other.
struct Ring::Pipe {
  alignas(64) std::atomic<uint32_t> put;
  std::atomic<uint32_t> wants_room;
  alignas(64) std::atomic<uint32_t> taken;
  std::atomic<uint32_t> wants_bytes;
  alignas(64) std::array<char, kCapacity> bytes;
};

struct Ring::Memory {
  Pipe calls;
  Pipe results;
  std::array<char, 256> reason;
};

absl::StatusOr<UniqueFd> Ring::NewMemory() {
  UniqueFd fd(memfd_create("ferry-ring", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!fd.valid() || ftruncate(fd.get(), sizeof(Memory)) != 0 ||
      fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return ErrnoError("cannot make a ring");
  }
  return fd;
}

absl::StatusOr<Ring> Ring::Open(int memory, UniqueFd& socket, End end) {
  struct stat info = {};
  if (fstat(memory, &info) != 0) return ErrnoError("cannot open a ring");
  if (info.st_size != sizeof(Memory)) {
    return absl::UnimplementedError("the ring is of another version; use one release at both ends");
  }
  void* base = mmap(nullptr, sizeof(Memory), PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
  if (base == MAP_FAILED) return ErrnoError("cannot map a ring");
  return Ring({static_cast<Memory*>(base), [](Memory* mapped) { munmap(mapped, sizeof(Memory)); }},
              std::move(socket), end);
}

Ring::Ring(std::shared_ptr<Memory> memory, UniqueFd socket, End end)
    : memory_(std::move(memory)),
      socket_(std::move(socket)),
      out_(end == End::kClient ? &memory_->calls : &memory_->results),
      in_(end == End::kClient ? &memory_->results : &memory_->calls) {}

uint32_t Ring::Room() const { return kCapacity - std::min(put_ - out_->taken, kCapacity); }
// 0 if the other end's count is corrupt, or an abandoned ring could yield gigabytes.
uint32_t Ring::Waiting() const {
  const uint32_t count = in_->put - taken_;
  return count <= kCapacity ? count : 0;
}

void Ring::Put(absl::string_view& bytes) {
  const size_t size = std::min<size_t>(bytes.size(), Room());
  if (size == 0) return;
  const size_t before_end = std::min<size_t>(size, kCapacity - put_ % kCapacity);
  bytes.copy(&out_->bytes[put_ % kCapacity], before_end);
  bytes.copy(out_->bytes.data(), size - before_end, before_end);
  bytes.remove_prefix(size);
  out_->put = put_ += size;
  if (Lower(out_->wants_bytes)) RingBell();
}

void Ring::PutOrAskForRoom(absl::string_view& bytes) {
  Put(bytes);
  if (bytes.empty()) return;
  out_->wants_room = 1;
  Put(bytes);
}

std::optional<uint32_t> Ring::TakeLength() {
  uint32_t length = 0;
  Take(length_, sizeof(length));
  if (length_.size() < sizeof(length)) return std::nullopt;
  std::memcpy(&length, length_.data(), sizeof(length));
  length_.clear();
  return length;
}

bool Ring::Take(std::string& message, size_t length) {
  const size_t size = std::min<size_t>(length - message.size(), Waiting());
  if (size == 0) return false;
  const size_t before_end = std::min<size_t>(size, kCapacity - taken_ % kCapacity);
  message.append(&in_->bytes[taken_ % kCapacity], before_end);
  message.append(in_->bytes.data(), size - before_end);
  in_->taken = taken_ += size;
  if (Lower(in_->wants_room)) RingBell();
  return true;
}

bool Ring::AskForBytes() {
  in_->wants_bytes = 1;
  return Waiting() == 0;
}

void Ring::StayAwake() { Lower(in_->wants_bytes); }

void Ring::RingBell() const { Send(socket(), kBell); }
void Ring::Ping() const { Send(socket(), kPing); }

bool Ring::AnswerBell() const {
  char packet = 0;
  const ssize_t size = recv(socket(), &packet, 1, MSG_DONTWAIT);
  if (packet == kPing) RingBell();
  return size > 0 || (size < 0 && (errno == EAGAIN || errno == EINTR));
}

void Ring::Close(absl::string_view reason) {
  reason.copy(memory_->reason.data(), memory_->reason.size());
  shutdown(socket(), SHUT_RDWR);
}

std::string Ring::reason() const {
  const auto& text = memory_->reason;
  return Printable({text.data(), strnlen(text.data(), text.size())}, text.size());
}

}  // namespace ferry
