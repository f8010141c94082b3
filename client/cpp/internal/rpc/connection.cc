#include "client/cpp/internal/rpc/connection.h"

#include <pthread.h>

#include "client/cpp/internal/rpc/ring_stream.h"
#include "core/text.h"
#include "core/version.h"
#include "core/wire.h"

namespace ferry::internal {
namespace {

// The calls that may allocate on a GPU, and change nothing if that fails. A collective is not among
// them, because its refusal reaches the other ranks.
bool MayAllocateOnGpu(const v1::Call& call) {
  return call.has_open_gpu() || call.has_allocate() || call.has_reserve_shard() ||
         call.has_move_to_device() || call.has_move() ||
         (call.has_slice_intervals() && !call.slice_intervals().has_destination());
}

}  // namespace

pid_t CurrentProcess() {
  static pid_t current = [] {
    pthread_atfork(nullptr, nullptr, [] { current = getpid(); });
    return getpid();
  }();
  return current;
}

absl::StatusOr<std::shared_ptr<Connection>> Connection::Open(Channel channel,
                                                             const v1::ConnectRequest& request,
                                                             Gpus::Hooks gpu_hooks) {
  FERRY_ASSIGN_OR_RETURN(const v1::ConnectResponse response, channel.Connect(request));
  if (response.revision() < kRevision && !request.even_if_draining()) {
    return InvalidArgument(
        "the daemon at %s is of an older release than this library, and would misread its calls; "
        "upgrade and restart it, or if a client started it, end its process",
        Quote(channel.address()));
  }
  FERRY_ASSIGN_OR_RETURN(const absl::Duration idle_limit, FromProto(response.idle_limit()));
  std::unique_ptr<ArenaMapper> mapper;
  std::unique_ptr<CallStream> stream;
  if (channel.socket_path().empty()) {
    stream = channel.Submit(response.secret());
  } else {
    FERRY_ASSIGN_OR_RETURN(mapper, ArenaMapper::Attach(channel.socket_path(), response.secret()));
    FERRY_ASSIGN_OR_RETURN(stream, OpenRingStream(channel.socket_path(), response.secret()));
  }
  // A forked child leaks the connection, since closing it would end the parent's client.
  std::shared_ptr<Connection> connection(new Connection(std::move(channel), std::move(mapper),
                                                        std::move(stream), std::move(gpu_hooks)),
                                         [](Connection* open) {
                                           if (open->CheckProcess().ok()) delete open;
                                         });
  connection->reader_ = std::thread(&Connection::ReadResults, connection.get());
  if (connection->mapper_ == nullptr) {
    connection->renewer_ = std::thread(&Connection::RenewEvery, connection.get(), idle_limit / 4);
  }
  return connection;
}

Connection::Connection(Channel channel, std::unique_ptr<ArenaMapper> mapper,
                       std::unique_ptr<CallStream> stream, Gpus::Hooks gpu_hooks)
    : channel_(std::move(channel)),
      mapper_(std::move(mapper)),
      stream_(std::move(stream)),
      gpus_([this](v1::Call call) { return Call(std::move(call)); }, mapper_ != nullptr,
            std::move(gpu_hooks)) {}

Connection::~Connection() {
  publishes_.AwaitPromptOutcomes();
  Close(/*has_finished=*/false);
  publishes_.Print().IgnoreError();
}

absl::Status Connection::CheckProcess() const {
  if (CurrentProcess() == process_) return absl::OkStatus();
  return InvalidArgument(
      "this client belongs to process %d, and cannot be used after a fork; "
      "start the child with exec or spawn, and connect there",
      process_);
}

absl::Status Connection::AwaitClaims(const Array& array, absl::Duration timeout) {
  FERRY_RETURN_IF_ERROR(CheckProcess());
  return claims_.Await(array, channel_.interrupter(), timeout);
}

absl::StatusOr<v1::Result> Connection::Call(v1::Call call) {
  if (!gpus_.can_free_cache() || !MayAllocateOnGpu(call)) return Await(Start(std::move(call)));
  absl::StatusOr<v1::Result> result = Await(Start(call));
  if (ReasonOf(result.status()) == Reason::kGpuFull && gpus_.FreeCache())
    return Await(Start(std::move(call)));
  return result;
}

PendingResult Connection::Start(v1::Call call) {
  std::promise<absl::StatusOr<v1::Result>> promise;
  PendingResult pending = {.result = promise.get_future()};
  pending.call_id = Start(
      std::move(call), [promise = std::move(promise)](absl::StatusOr<v1::Result> result) mutable {
        promise.set_value(std::move(result));
      });
  return pending;
}

uint64_t Connection::Start(v1::Call call, Reply<v1::Result> reply) {
  absl::Status usable = CheckProcess();
  uint64_t id = 0;
  if (usable.ok()) {
    const MutexLock lock(mutex_);
    usable = ended_;
    id = ++call_count_;
    if (usable.ok()) std::swap(pending_[id], reply);
  }
  call.set_id(id);
  usable.ok() ? Write(std::move(call)) : reply(usable);
  return id;
}

absl::StatusOr<v1::Result> Connection::Await(PendingResult pending) {
  const absl::Status interruption = AwaitFuture(pending.result).status();
  if (!interruption.ok()) {
    // The call may yet succeed, and its result then matters. A frozen daemon will not answer.
    Cancel(pending.call_id);
    if (pending.result.wait_for(std::chrono::seconds(1)) != std::future_status::ready) {
      return interruption;
    }
  }
  return pending.result.get();
}

void Connection::Cancel(uint64_t call_id) {
  v1::SubmitRequest request;
  request.add_cancelled_call_ids(call_id);
  if (CheckProcess().ok()) Write(request);
}

void Connection::Watch(v1::Call call, std::function<void()> on_end) {
  const uint64_t id =
      Start(std::move(call), [on_end = std::move(on_end)](const auto&) { on_end(); });
  const MutexLock lock(mutex_);
  if (pending_.contains(id)) watches_.insert(id);
}

void Connection::Post(v1::Call call) {
  if (CheckProcess().ok()) Write(std::move(call));
}

void Connection::Write(v1::Call call) {
  v1::SubmitRequest request;
  *request.add_calls() = std::move(call);
  Write(request);
}

// If the write fails, the reader sees the stream end, and fails whatever is pending.
void Connection::Write(const v1::SubmitRequest& request) {
  const MutexLock lock(write_mutex_);
  writable_ = writable_ && stream_->Write(request);
}

absl::StatusOr<bool> Connection::IsBusy() {
  FERRY_RETURN_IF_ERROR(CheckProcess());
  const MutexLock lock(mutex_);
  FERRY_RETURN_IF_ERROR(ended_);
  return pending_.size() > watches_.size();
}

void Connection::Close(bool has_finished) {
  if (!CheckProcess().ok()) return;
  std::call_once(close_once_, [&] {
    late_errors_.Await(std::nullopt);
    gpus_.Close();
    publishes_.OnClosing();
    {
      const MutexLock lock(mutex_);
      ended_.Update(absl::UnavailableError("this client has been closed"));
    }
    v1::Call farewell;
    farewell.mutable_disconnect();
    if (has_finished) Write(std::move(farewell));
    {
      const MutexLock lock(write_mutex_);
      if (std::exchange(writable_, false)) stream_->CloseWrites();
    }
    // The daemon closes its side once the client's tasks have stopped, unless it is frozen.
    AwaitStreamEnd(absl::Seconds(5));
    stream_->Cancel();
    reader_.join();
    if (renewer_.joinable()) renewer_.join();
    if (mapper_ != nullptr) mapper_->Close();
  });
}

void Connection::Deliver(v1::SubmitResponse& response) {
  for (v1::Result& result : *response.mutable_results()) {
    MutexLock lock(mutex_);
    auto call = pending_.extract(result.id());
    watches_.erase(result.id());
    lock.unlock();
    if (!call) continue;
    if (result.has_error()) {
      call.mapped()(FromProto(result.error()));
    } else {
      call.mapped()(std::move(result));
    }
  }
}

void Connection::ReadBriefly(absl::FunctionRef<bool()> done) {
  stream_->ReadBriefly([this](v1::SubmitResponse& response) { Deliver(response); }, done);
}

void Connection::ReadResults() {
  stream_->ReadAll([this](v1::SubmitResponse& response) { Deliver(response); });

  const MutexLock writing(write_mutex_);
  const MutexLock lock(mutex_);
  writable_ = false;
  ended_.Update(
      absl::UnavailableError(absl::StrFormat("lost the connection to the daemon at %s (%s)",
                                             Quote(channel_.address()), stream_->Finish())));
  for (auto& [id, reply] : pending_) reply(ended_);
  pending_.clear();
  stream_finished_ = true;
  changed_.notify_all();
}

void Connection::RenewEvery(absl::Duration period) {
  v1::Call renew;
  renew.mutable_renew();
  while (!AwaitStreamEnd(period)) Write(renew);
}

bool Connection::AwaitStreamEnd(absl::Duration timeout) {
  MutexLock lock(mutex_);
  return changed_.wait_for(lock, absl::ToChronoMicroseconds(timeout), [this] {
    mutex_.AssertHeld();
    return stream_finished_;
  });
}

}  // namespace ferry::internal
