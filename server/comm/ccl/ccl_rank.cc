#include "server/comm/ccl/ccl_rank.h"

#include <future>
#include <thread>

#include "server/device/cuda/cuda_event.h"

namespace ferry::server {
namespace {

absl::Status CheckStop(const std::stop_token& stop) {
  return stop.stop_requested() ? absl::CancelledError("stopped") : absl::OkStatus();
}

}  // namespace

CclLibrary::Comm CclRank::comm() {
  const MutexLock lock(mutex_);
  return comm_;
}

void CclRank::Start(std::string id, int rank, int rank_count, std::stop_token stop, Done done) {
  absl::StatusOr<std::unique_ptr<cuda::Stream>> stream = gpu_.NewStream();
  if (!stream.ok()) return done(stream.status());
  stream_ = *std::move(stream);
  stream_handle_ = stream_->handle();
  if (library_->start_blocks) {
    return StartOnOwnThread(std::move(id), rank, rank_count, std::move(stop), std::move(done));
  }
  device_.issuer().PollAndHandOff(
      [=, this, self = shared_from_this(), called = false]() mutable -> absl::StatusOr<bool> {
        FERRY_RETURN_IF_ERROR(CheckStop(stop));
        if (!std::exchange(called, true)) {
          const MutexLock lock(mutex_);
          FERRY_RETURN_IF_ERROR(
              library_->Check(library_->start(&comm_, rank_count, id.data(), rank), "starting"));
        }
        return IsSettled(stop, "starting");
      },
      std::move(done));
}

// If a peer dies meanwhile, the thread may never return, and is left behind.
void CclRank::StartOnOwnThread(std::string id, int rank, int rank_count, std::stop_token stop,
                               Done done) {
  std::packaged_task<absl::Status()> start([=, this, self = shared_from_this()] {
    FERRY_RETURN_IF_ERROR(gpu_.MakeCurrent());
    CclLibrary::Comm made = nullptr;
    FERRY_RETURN_IF_ERROR(
        library_->Check(library_->start(&made, rank_count, id.data(), rank), "starting"));
    MutexLock lock(mutex_);
    if (!released_) std::swap(comm_, made);
    lock.unlock();
    if (made != nullptr) library_->abort(made);
    return absl::OkStatus();
  });
  device_.issuer().PollAndHandOff(
      [started = start.get_future(), stop]() mutable -> absl::StatusOr<bool> {
        FERRY_RETURN_IF_ERROR(CheckStop(stop));
        if (started.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return false;
        FERRY_RETURN_IF_ERROR(started.get());
        return true;
      },
      std::move(done));
  std::thread(std::move(start)).detach();
}

// Whether the library has finished the host's part of the last call.
absl::StatusOr<bool> CclRank::IsSettled(const std::stop_token& stop, absl::string_view what) {
  FERRY_RETURN_IF_ERROR(CheckStop(stop));
  const CclLibrary::Result result = library_->async_error(comm());
  FERRY_RETURN_IF_ERROR(library_->Check(result, what));
  return result == CclLibrary::kSuccess;
}

void CclRank::Issue(std::vector<CclCall> calls, RankBuffers buffers, std::stop_token stop,
                    Done done) {
  device_.issuer().PollAndHandOff(
      [this, self = shared_from_this(), calls = std::move(calls), event = buffers.event,
       on_recorded = std::move(buffers.on_recorded), stop,
       called = false]() mutable -> absl::StatusOr<bool> {
        FERRY_RETURN_IF_ERROR(CheckStop(stop));
        if (!std::exchange(called, true)) FERRY_RETURN_IF_ERROR(Enqueue(calls));
        // Record the event only once the launch has settled, or it could precede the kernel.
        FERRY_ASSIGN_OR_RETURN(const bool settled, IsSettled(stop, "running a collective"));
        if (!settled) return false;
        if (event != nullptr) {
          FERRY_RETURN_IF_ERROR(stream_->Record(CudaEvent::Of(*std::exchange(event, nullptr))));
          on_recorded();
        }
        // A kernel that ends because of an error must not pass for one that has finished.
        FERRY_ASSIGN_OR_RETURN(const bool drained, stream_->IsIdle());
        return drained ? IsSettled(stop, "running a collective") : false;
      },
      std::move(done));
}

absl::Status CclRank::Enqueue(const std::vector<CclCall>& calls) {
  FERRY_RETURN_IF_ERROR(gpu_.failure());
  for (const CclCall& call : calls) {
    if (call.kind != CclCall::Kind::kCopy) continue;
    FERRY_RETURN_IF_ERROR(stream_->Copy(call.out, call.in, static_cast<int64_t>(call.count)));
  }
  constexpr absl::string_view kWhat = "launching a collective";
  const CclLibrary::Comm open = comm();
  FERRY_RETURN_IF_ERROR(library_->Check(library_->group_start(open), kWhat));
  absl::Status status;
  for (const CclCall& call : calls) {
    if (status.ok()) status = library_->Check(Make(call, open), kWhat);
  }
  // Close the library's group even after an error, or this thread's next calls would join it.
  status.Update(library_->Check(library_->group_end(open), kWhat));
  return status;
}

CclLibrary::Result CclRank::Make(const CclCall& call, CclLibrary::Comm comm) {
  const auto& [kind, in, out, count, peer, type, op] = call;
  const CclLibrary& library = *library_;
  void* const stream = library.stream_is_boxed ? &stream_handle_ : stream_handle_;
  using enum CclCall::Kind;
  // clang-format off
  switch (kind) {
    case kAllGather: return library.all_gather(in, out, count, type, comm, stream);
    case kAllReduce: return library.all_reduce(in, out, count, type, op, comm, stream);
    case kBroadcast: return library.broadcast(in, out, count, type, peer, comm, stream);
    case kReduce: return library.reduce(in, out, count, type, op, peer, comm, stream);
    case kReduceScatter: return library.reduce_scatter(in, out, count, type, op, comm, stream);
    case kSend: return library.send(in, count, type, peer, comm, stream);
    case kRecv: return library.recv(out, count, type, peer, comm, stream);
    case kCopy: break;
  }
  // clang-format on
  return CclLibrary::kSuccess;
}

void CclRank::Release(bool in_good_order) {
  MutexLock lock(mutex_);
  released_ = true;
  const CclLibrary::Comm open = comm_;
  lock.unlock();
  if (open == nullptr) return;
  gpu_.MakeCurrent().IgnoreError();
  (in_good_order ? library_->close : library_->abort)(open);
  stream_->Synchronize().IgnoreError();  // Fails only on a failed GPU, which runs nothing.
}

}  // namespace ferry::server
