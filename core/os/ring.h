// Messages between a local client and its daemon, through shared memory. An end that has gone to
// sleep is woken by a packet on a socket: its *bell*. clients.proto gives the layout.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <string>

#include "core/os/unique_fd.h"
#include "core/status.h"

namespace ferry {

// One end of a ring. Its positions are private, so a faulty peer can corrupt only the bytes that
// this end reads. No method blocks. One thread may put while another takes.
class Ring {
 public:
  enum class End { kClient, kDaemon };

  static absl::StatusOr<UniqueFd> NewMemory();

  // Takes ownership of `socket` only on success.
  static absl::StatusOr<Ring> Open(int memory, UniqueFd& socket, End end);

  // Writes the length and then the message. Over `limit`, only the length, which the peer refuses.
  template <typename Message>
  static void Frame(const Message& message, std::string& frame, size_t limit = INT32_MAX) {
    const auto size = static_cast<uint32_t>(std::min<size_t>(message.ByteSizeLong(), UINT32_MAX));
    frame.resize(sizeof(size) + (size > limit ? 0 : size));
    std::memcpy(frame.data(), &size, sizeof(size));
    if (size > limit) return;
    message.SerializeWithCachedSizesToArray(reinterpret_cast<uint8_t*>(&frame[sizeof(size)]));
  }

  // Writes what fits, and removes that from `bytes`.
  void Put(absl::string_view& bytes);

  // Like Put(). If bytes remain, asks the other end to ring the bell once there is room.
  void PutOrAskForRoom(absl::string_view& bytes);

  // The next message's length, once it has arrived. Each length is returned once.
  std::optional<uint32_t> TakeLength();

  // Appends what has come, until `message` has `length` bytes. Returns whether it took any.
  bool Take(std::string& message, size_t length);

  // Asks for the bell once there are bytes to take. False if there are some already.
  bool AskForBytes();
  void StayAwake();

  // Readable when the bell has rung, or the other end has gone.
  int socket() const { return socket_.get(); }
  void RingBell() const;
  // Asks the other end to ring the bell, to show that it is alive.
  void Ping() const;
  // Takes one packet, if there is one. False once the other end has gone.
  bool AnswerBell() const;

  // The daemon says why it has closed the ring.
  void Close(absl::string_view reason);
  std::string reason() const;

 private:
  struct Pipe;
  struct Memory;

  Ring(std::shared_ptr<Memory> memory, UniqueFd socket, End end);

  uint32_t Room() const;
  uint32_t Waiting() const;

  std::shared_ptr<Memory> memory_;
  UniqueFd socket_;
  Pipe* out_;
  Pipe* in_;
  uint32_t put_ = 0;
  uint32_t taken_ = 0;
  std::string length_;  // The bytes of the next length that have arrived.
};

}  // namespace ferry
