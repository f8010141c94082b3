#pragma once

#include <memory>
#include <optional>
#include <string>

#include "core/mutex.h"
#include "core/os/ring.h"
#include "server/rpc/submit_port.h"

namespace ferry::server {

// The daemon's end of a ring. Any thread may call Write() and Finish(). The rest, and all
// callbacks, are for the thread that serves the rings.
class RingPort : public SubmitPort {
 public:
  RingPort(Ring ring, Budget& overhead) : ring_(std::move(ring)), overhead_(overhead) {}

  void Read(v1::SubmitRequest& request, const std::shared_ptr<Budget>& own,
            Reply<Share> on_read) override;
  void GiveWay(absl::AnyInvocable<void()> resume) override { resume_ = std::move(resume); }
  std::optional<bool> Write(const v1::SubmitResponse& response,
                            absl::AnyInvocable<void(bool)> on_written) override;
  void Finish(const absl::Status& status) override;

  int socket() const { return ring_.socket(); }

  // Call when socket() is readable: the client's doorbell. False once the client has hung up.
  bool AnswerBell();

  // Advances one pending resume, write or read. Returns whether there was progress.
  bool Step();

  // Asks the client to ring the doorbell when it next writes. False if work is already pending.
  bool Doze();

  // Fails or drops the pending callbacks, which releases the SubmitStream.
  void Abandon();

 private:
  bool StepWriting();
  bool StepReading();
  absl::Status BeginMessage(uint32_t length);
  absl::StatusOr<Share> ParseMessage();
  std::optional<bool> Flush() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Ring ring_;
  Budget& overhead_;

  v1::SubmitRequest* request_ = nullptr;
  std::shared_ptr<Budget> own_;
  Reply<Share> on_read_;
  absl::AnyInvocable<void()> resume_;
  std::optional<uint32_t> length_;
  std::string message_;
  Share message_share_;

  Mutex mutex_;
  std::string frame_ ABSL_GUARDED_BY(mutex_);
  absl::string_view unsent_ ABSL_GUARDED_BY(mutex_);  // Of `frame_`.
  absl::AnyInvocable<void(bool)> on_written_ ABSL_GUARDED_BY(mutex_);
  bool hung_up_ = false;  // Written only by the thread that serves the rings.
};

}  // namespace ferry::server
