#include "server/transport/ucx_transport.h"

#include <sys/eventfd.h>

#include <condition_variable>
#include <list>
#include <optional>
#include <thread>

#include "absl/time/clock.h"
#include "core/mutex.h"
#include "core/os/unique_fd.h"
#include "server/runtime/descriptor_limit.h"
#include "server/transport/ucx_worker.h"

namespace ferry::server {
namespace {

constexpr absl::Duration kConnectTimeout = absl::Seconds(10);
constexpr int kDescriptorsOfAWorker = 8;

// Only the transport's own thread uses the worker. Other threads queue calls for it.
class UcxTransport : public Transport {
 public:
  UcxTransport(std::shared_ptr<const UcxLibrary> ucx, std::unique_ptr<UcxWorker> worker,
               UniqueFd wakeup, int node, int node_count)
      : ucx_(std::move(ucx)),
        worker_(std::move(worker)),
        wakeup_(std::move(wakeup)),
        node_(node),
        node_count_(node_count),
        thread_([this] { Serve(); }) {}
  ~UcxTransport() override { Abort(); }

  std::vector<std::string> Addresses() override {
    return std::vector(node_count_, worker_->address());
  }

  absl::Status Connect(const std::vector<std::string>& addresses) override {
    const auto start = [&](Requests& requests) {
      for (int node = 0; node < node_count_; ++node) {
        if (node != node_) requests.push_back(worker_->Connect(node, addresses[node]));
      }
    };
    return Run(start, kConnectTimeout, [] {});
  }

  absl::Status TransferWhile(uint64_t tag, absl::Span<const Send> sends,
                             absl::Span<const Receive> receives, absl::Duration timeout,
                             absl::FunctionRef<void()> meanwhile) override {
    const auto start = [&](Requests& requests) {
      for (const Receive& receive : receives) requests.push_back(worker_->Start(tag, receive));
      for (const Send& send : sends) requests.push_back(worker_->Start(tag, send));
    };
    return Run(start, timeout, meanwhile);
  }

  void Abort() override {
    MutexLock lock(mutex_);
    is_aborted_ = true;
    eventfd_write(wakeup_.get(), 1);
    while (!is_closed_) changed_.wait(lock);
  }

 private:
  using Requests = std::vector<UcxWorker::Request>;

  struct Call {
    absl::FunctionRef<void(Requests&)> start;
    absl::Time deadline;
    Requests requests;
    absl::Status outcome = LinksAbortedError();
    bool has_ended = false;  // Guarded by `mutex_`. Until then, the rest is the thread's.
  };

  absl::Status Run(absl::FunctionRef<void(Requests&)> start, absl::Duration timeout,
                   absl::FunctionRef<void()> meanwhile) {
    Call call = {start, absl::Now() + timeout};
    MutexLock lock(mutex_);
    if (is_aborted_) return LinksAbortedError();
    queued_.push_back(&call);
    lock.unlock();
    eventfd_write(wakeup_.get(), 1);
    meanwhile();
    lock.lock();
    while (!call.has_ended && !is_closed_) changed_.wait(lock);
    return call.outcome;
  }

  void Serve() {
    std::list<Call*> running;
    while (StartQueued(running) && EndFinished(running)) {
      absl::Duration limit = absl::Seconds(1);
      for (const Call* call : running) limit = std::min(limit, call->deadline - absl::Now());
      worker_->Wait(wakeup_.get(), std::max(limit, absl::Milliseconds(1)));
    }
    Requests unfinished;
    for (const Call* call : running) {
      unfinished.insert(unfinished.end(), call->requests.begin(), call->requests.end());
    }
    worker_->Close(std::move(unfinished));
    const MutexLock lock(mutex_);
    is_aborted_ = is_closed_ = true;
    changed_.notify_all();
  }

  // Returns false after Abort().
  bool StartQueued(std::list<Call*>& running) {
    eventfd_t ignored = 0;
    eventfd_read(wakeup_.get(), &ignored);
    MutexLock lock(mutex_);
    if (is_aborted_) return false;
    std::list<Call*> started = std::exchange(queued_, {});
    lock.unlock();
    for (Call* call : started) call->start(call->requests);
    running.splice(running.end(), started);
    return true;
  }

  // Returns false if a call has failed. That call ends only once the worker has closed.
  bool EndFinished(std::list<Call*>& running) {
    worker_->Progress();
    for (auto next = running.begin(); next != running.end();) {
      const auto entry = next++;
      Call& call = **entry;
      const std::optional<absl::Status> outcome = OutcomeOf(call);
      if (!outcome) continue;
      call.outcome = *outcome;
      if (!outcome->ok()) return false;
      running.erase(entry);
      const MutexLock lock(mutex_);
      call.has_ended = true;
      changed_.notify_all();
    }
    return true;
  }

  std::optional<absl::Status> OutcomeOf(Call& call) {
    bool is_running = false;
    for (UcxWorker::Request& request : call.requests) {
      ucs_status_t outcome = worker_->Outcome(request);
      if (outcome == UCS_INPROGRESS && absl::Now() >= call.deadline) outcome = UCS_ERR_TIMED_OUT;
      is_running |= outcome == UCS_INPROGRESS;
      if (outcome == UCS_INPROGRESS || outcome == UCS_OK) continue;
      return WithRanksAtFault(ucx_->Check(outcome, "its link"), {request.node});
    }
    return is_running ? std::nullopt : std::optional(absl::OkStatus());
  }

  const std::shared_ptr<const UcxLibrary> ucx_;
  const std::unique_ptr<UcxWorker> worker_;
  const UniqueFd wakeup_;
  const int node_;
  const int node_count_;

  Mutex mutex_;
  std::condition_variable changed_;
  std::list<Call*> queued_ ABSL_GUARDED_BY(mutex_);
  bool is_aborted_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_closed_ ABSL_GUARDED_BY(mutex_) = false;

  std::jthread thread_;  // Last, so that it starts after the rest and is joined first.
};

}  // namespace

absl::StatusOr<UcxTransports> OpenUcx(const std::string& file, const std::string& tcp_interface) {
  FERRY_ASSIGN_OR_RETURN(const auto ucx, UcxLibrary::Open(file, tcp_interface));
  return UcxTransports{
      ucx->ucp_get_version_string(),
      [ucx](int node, int node_count) -> absl::StatusOr<std::shared_ptr<Transport>> {
        FERRY_RETURN_IF_ERROR(CheckDescriptorsToSpare(kDescriptorsOfAWorker + 2 * node_count));
        UniqueFd wakeup(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
        if (!wakeup.valid()) return ErrnoError("eventfd");
        FERRY_ASSIGN_OR_RETURN(auto worker, UcxWorker::Create(ucx, node, node_count));
        return std::make_shared<UcxTransport>(ucx, std::move(worker), std::move(wakeup), node,
                                              node_count);
      }};
}

}  // namespace ferry::server
