#include "server/rpc/submit_stream.h"

#include "core/limits.h"
#include "server/rpc/call_table.h"

namespace ferry::server {
namespace {

constexpr int64_t kMaxOutboxBytes = 32 * kMiB;
// Under the 4 MiB that gRPC clients accept by default.
constexpr int64_t kMaxBatchBytes = 2 * kMiB;

// How long one batch of calls may hold the thread before yielding to other clients.
constexpr std::chrono::milliseconds kLongestTurn(2);

int64_t Footprint(const v1::Result& result) {
  return static_cast<int64_t>(result.ByteSizeLong() + sizeof(result));
}

}  // namespace

void SubmitStream::Serve() {
  absl::StatusOr<std::shared_ptr<void>> quota = client_->streams().Take();
  if (!quota.ok()) return Close(quota.status());
  quota_ = *std::move(quota);
  end_hook_ = client_->AddEndHook([weak = weak_from_this()](const std::string& cause) {
    if (const auto self = weak.lock()) self->Close(ClientEndedError(cause));
  });
  DispatchCalls();
}

void SubmitStream::DispatchCalls() {
  Caller caller = {node_, client_};
  const auto end_of_turn = EventLoop::Clock::now() + kLongestTurn;
  while (true) {
    {
      const MutexLock lock(mutex_);
      if (closing_) return;
      paused_ = outbox_bytes_ > kMaxOutboxBytes;
      if (paused_) return;
      if (next_call_ == request_.calls_size()) {
        request_ = {};
        request_share_ = nullptr;
        next_call_ = 0;
        return port_->Read(request_, client_->transfer_budget(),
                           std::bind_front(&SubmitStream::OnRead, shared_from_this()));
      }
      if (next_call_ > 0 && EventLoop::Clock::now() > end_of_turn) {
        return port_->GiveWay([self = shared_from_this()] { self->DispatchCalls(); });
      }
      ++unanswered_;
      const uint64_t id = request_.calls(next_call_).id();
      caller.hung_up = id == 0 ? std::stop_token() : hang_ups_[id].get_token();
    }
    client_->Touch();
    Dispatch(caller, *request_.mutable_calls(next_call_++),
             [self = shared_from_this(), share = request_share_](v1::Result result) {
               self->OnResult(std::move(result));
             });
  }
}

void SubmitStream::OnRead(absl::StatusOr<SubmitPort::Share> share) {
  if (share.ok()) {
    request_share_ = *std::move(share);
    for (const uint64_t id : request_.cancelled_call_ids()) HangUp(id);
    return DispatchCalls();
  }
  if (!absl::IsOutOfRange(share.status())) Close(share.status());
  client_->RemoveEndHook(end_hook_);
  if (client_->options().end_with_stream) node_.clients.End(*client_, "its connection closed");
  Close(absl::OkStatus());
}

void SubmitStream::HangUp(uint64_t call_id) {
  MutexLock lock(mutex_);
  const auto call = hang_ups_.extract(call_id);
  lock.unlock();
  if (call) call.mapped().request_stop();
}

void SubmitStream::OnResult(v1::Result result) {
  const MutexLock lock(mutex_);
  --unanswered_;
  hang_ups_.erase(result.id());
  if (result.id() != 0 && !broken_) {
    const int64_t size = Footprint(result);
    outbox_bytes_ += size;
    outbox_.emplace_back(std::move(result), client_->transfer_budget()->Overdraw(size));
  }
  WriteOrFinish();
}

void SubmitStream::EndWrite(bool ok) {
  writing_ = false;
  being_written_.clear();
  if (ok) return;
  broken_ = true;
  outbox_.clear();
  outbox_bytes_ = 0;
}

void SubmitStream::OnWritten(bool ok) {
  MutexLock lock(mutex_);
  EndWrite(ok);
  WriteOrFinish();
  if (!std::exchange(paused_, false)) return;
  lock.unlock();
  DispatchCalls();
}

void SubmitStream::Close(absl::Status status) {
  const MutexLock lock(mutex_);
  if (!closing_) closing_ = std::move(status);
  WriteOrFinish();
}

void SubmitStream::WriteOrFinish() {
  while (!writing_ && !finished_ && !outbox_.empty()) {
    v1::SubmitResponse batch;
    int64_t batch_bytes = 0;
    do {
      batch_bytes += Footprint(outbox_.front().first);
      *batch.add_results() = std::move(outbox_.front().first);
      being_written_.push_back(std::move(outbox_.front().second));
      outbox_.pop_front();
    } while (!outbox_.empty() && batch_bytes + Footprint(outbox_.front().first) <= kMaxBatchBytes);
    outbox_bytes_ -= batch_bytes;
    writing_ = true;
    const std::optional<bool> sent =
        port_->Write(batch, [self = shared_from_this()](bool ok) { self->OnWritten(ok); });
    if (sent) EndWrite(*sent);
  }
  if (closing_ && !writing_ && unanswered_ == 0 && !std::exchange(finished_, true)) {
    port_->Finish(*closing_);
  }
}

}  // namespace ferry::server
