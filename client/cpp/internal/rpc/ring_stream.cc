#include "client/cpp/internal/rpc/ring_stream.h"

#include <poll.h>
#include <sys/socket.h>

#include <atomic>
#include <mutex>
#include <thread>

#include "client/cpp/internal/rpc/descriptor_socket.h"
#include "core/limits.h"
#include "core/os/ring.h"
#include "core/os/spin.h"

namespace ferry::internal {
namespace {

void Empty(std::string& buffer) {
  buffer.clear();
  if (buffer.capacity() > kMiB) buffer.shrink_to_fit();
}

class RingStream : public CallStream {
 public:
  explicit RingStream(Ring ring) : ring_(std::move(ring)) {}

  bool Write(const v1::SubmitRequest& request) override {
    Ring::Frame(request, frame_, kMaxMessageBytes);
    absl::string_view unsent = frame_;
    ring_.Put(unsent);
    // Polls for room: a full ring is rare, and only the reading thread may wait on the socket.
    for (Spin spin; !unsent.empty() && !ended_;) {
      if (!spin.Again()) std::this_thread::sleep_for(std::chrono::microseconds(100));
      const size_t before = unsent.size();
      ring_.Put(unsent);
      if (unsent.size() < before) spin.Restart();
    }
    Empty(frame_);
    return unsent.empty();
  }

  void ReadAll(Deliver deliver) override {
    for (bool is_open = true; is_open;) {
      {
        const std::lock_guard lock(read_mutex_);
        ReadUntilAsleep(deliver);
      }
      is_open = AwaitBell();
    }
    const std::lock_guard lock(read_mutex_);
    ReadUntilAsleep(deliver);
    ended_ = true;
  }

  void ReadBriefly(Deliver deliver, absl::FunctionRef<bool()> done) override {
    std::unique_lock lock(read_mutex_, std::defer_lock);
    for (Spin spin; !done();) {
      if (!lock && lock.try_lock()) ring_.StayAwake();
      if (!(lock && Read(deliver)) && !spin.Again()) break;
    }
    if (lock) ReadUntilAsleep(deliver);
  }

  void CloseWrites() override { shutdown(ring_.socket(), SHUT_WR); }
  void Cancel() override { shutdown(ring_.socket(), SHUT_RDWR); }

  std::string Finish() override {
    Cancel();
    if (is_frozen_)
      return "it did not answer for " + absl::FormatDuration(absl::FromChrono(kSilenceLimit));
    const std::string reason = ring_.reason();
    return reason.empty() ? "it has closed the connection, or died" : reason;
  }

 private:
  // Returns whether any bytes had come.
  bool Read(Deliver deliver) {
    if (!length_ && !(length_ = ring_.TakeLength())) return false;
    const bool took = ring_.Take(message_, *length_);
    if (message_.size() < *length_) return took;
    v1::SubmitResponse response;
    response.ParseFromString(message_) ? deliver(response) : Cancel();
    length_.reset();
    Empty(message_);
    return true;
  }

  void ReadUntilAsleep(Deliver deliver) {
    while (Read(deliver) || !ring_.AskForBytes()) continue;
  }

  // Polls in several spells, so that a SIGSTOP of this process uses up one spell, not the timeout.
  bool AwaitBell() {
    constexpr int kSpells = 3;
    pollfd bell = {.fd = ring_.socket(), .events = POLLIN};
    for (int spell = 0; spell < kSpells; ++spell) {
      if (spell > 0) ring_.Ping();
      if (TEMP_FAILURE_RETRY(poll(&bell, 1, kSilenceLimit.count() / kSpells)) > 0) {
        return ring_.AnswerBell();
      }
    }
    is_frozen_ = true;
    return false;
  }

  Ring ring_;
  std::string frame_;
  std::atomic<bool> ended_ = false;
  bool is_frozen_ = false;

  std::mutex read_mutex_;  // Not Mutex: ReadBriefly() only tries to lock it.
  std::optional<uint32_t> length_;
  std::string message_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<CallStream>> OpenRingStream(const std::string& socket_path,
                                                           const std::string& client_secret) {
  FERRY_ASSIGN_OR_RETURN(UniqueFd socket, ConnectToDescriptorSocket(socket_path));
  v1::DescriptorRequest request;
  request.set_ring_client_secret(client_secret);
  FERRY_ASSIGN_OR_RETURN(const UniqueFd memory, RequestDescriptor(socket, request));
  FERRY_ASSIGN_OR_RETURN(Ring ring, Ring::Open(memory.get(), socket, Ring::End::kClient));
  return std::make_unique<RingStream>(std::move(ring));
}

}  // namespace ferry::internal
