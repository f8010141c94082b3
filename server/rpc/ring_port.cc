#include "server/rpc/ring_port.h"

#include "core/limits.h"
#include "core/text.h"
#include "google/protobuf/io/zero_copy_stream_impl_lite.h"
#include "server/rpc/message_share.h"

namespace ferry::server {
namespace {

void Empty(std::string& buffer) {
  buffer.clear();
  if (buffer.capacity() > kLargestFreeRequest) buffer.shrink_to_fit();
}

}  // namespace

void RingPort::Read(v1::SubmitRequest& request, const std::shared_ptr<Budget>& own,
                    Reply<Share> on_read) {
  request_ = &request;
  own_ = own;
  on_read_ = std::move(on_read);
}

std::optional<bool> RingPort::Write(const v1::SubmitResponse& response,
                                    absl::AnyInvocable<void(bool)> on_written) {
  const MutexLock lock(mutex_);
  Ring::Frame(response, frame_);
  unsent_ = frame_;
  const std::optional<bool> sent = Flush();
  if (!sent) on_written_ = std::move(on_written);
  return sent;
}

std::optional<bool> RingPort::Flush() {
  ring_.PutOrAskForRoom(unsent_);
  if (!unsent_.empty() && !hung_up_) return std::nullopt;
  const bool sent = std::exchange(unsent_, {}).empty();
  Empty(frame_);
  return sent;
}

void RingPort::Finish(const absl::Status& status) { ring_.Close(status.message()); }

bool RingPort::AnswerBell() {
  ring_.StayAwake();
  if (ring_.AnswerBell()) return true;
  const MutexLock lock(mutex_);
  hung_up_ = true;
  return false;
}

bool RingPort::Step() {
  if (!resume_) return StepWriting() || StepReading();
  std::exchange(resume_, nullptr)();
  return true;
}

bool RingPort::Doze() { return !resume_ && (!on_read_ || ring_.AskForBytes()); }

bool RingPort::StepWriting() {
  MutexLock lock(mutex_);
  if (!on_written_) return false;
  const size_t before = unsent_.size();
  const std::optional<bool> sent = Flush();
  if (!sent) return unsent_.size() < before;
  auto on_written = std::exchange(on_written_, nullptr);
  lock.unlock();
  on_written(*sent);
  return true;
}

bool RingPort::StepReading() {
  if (!on_read_) return false;
  const auto answer = [this](absl::StatusOr<Share> share) {
    std::exchange(on_read_, nullptr)(std::move(share));
    return true;
  };
  if (!length_ && (length_ = ring_.TakeLength())) {
    if (absl::Status begun = BeginMessage(*length_); !begun.ok()) return answer(std::move(begun));
  }
  const bool took = length_ && ring_.Take(message_, *length_);
  if (message_.size() == length_) return answer(ParseMessage());
  return took || (hung_up_ && answer(absl::OutOfRangeError("no more requests")));
}

absl::Status RingPort::BeginMessage(uint32_t length) {
  if (length > kMaxMessageBytes) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("a request of %s is past the limit of %s; send less at once",
                        FormatSize(length), FormatSize(kMaxMessageBytes)));
  }
  if (length <= kLargestFreeParsedRequest) return absl::OkStatus();
  // Try both budgets: earlier calls may fill the client's own, and other clients the common one.
  absl::StatusOr<Share> share = TakeShare(length, own_, overhead_);
  FERRY_ASSIGN_OR_RETURN(message_share_,
                         share.ok() ? std::move(share) : TakeShare(length, nullptr, overhead_));
  return absl::OkStatus();
}

absl::StatusOr<SubmitPort::Share> RingPort::ParseMessage() {
  absl::StatusOr<Share> share = nullptr;
  if (message_.size() > kLargestFreeRequest) {
    google::protobuf::io::ArrayInputStream bytes(message_.data(), static_cast<int>(*length_));
    share = TakeShareForParsing(bytes, *request_, own_, overhead_);
  }
  if (share.ok() && !request_->ParseFromString(message_)) share = MalformedRequestError(*request_);
  length_.reset();
  message_share_ = nullptr;
  Empty(message_);
  return share;
}

void RingPort::Abandon() {
  {
    const MutexLock lock(mutex_);
    hung_up_ = true;
  }
  StepWriting();
  on_read_ = nullptr;
  resume_ = nullptr;
}

}  // namespace ferry::server
