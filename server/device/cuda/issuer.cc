#include "server/device/cuda/issuer.h"

#include <algorithm>
#include <chrono>

#include "core/os/spin.h"

namespace ferry::server {
namespace {

using Clock = std::chrono::steady_clock;

// Spin for kSpin, since most work ends sooner and a sleep would add much latency. After that, sleep
// for a sixteenth of the time waited so far, up to kLongestPause.
constexpr Clock::duration kSpin = std::chrono::milliseconds(4);
constexpr Clock::duration kLongestPause = std::chrono::milliseconds(1);

}  // namespace

void Issuer::Poll(Step step, Done done) {
  MutexLock lock(mutex_);
  if (stopping_) {
    lock.unlock();
    return done(absl::UnavailableError("the daemon is shutting down"));
  }
  arrived_.push_back({std::move(step), std::move(done)});
  wake_.notify_one();
}

void Issuer::PollAndHandOff(Step step, Done done) {
  Poll(std::move(step), [this, done = std::move(done)](const absl::Status& outcome) mutable {
    threads_.Run([done = std::move(done), outcome]() mutable { done(outcome); });
  });
}

void Issuer::Run(Enqueue enqueue, Done done) {
  Poll(
      [this, enqueue = std::move(enqueue), stream = std::unique_ptr<cuda::Stream>(),
       enqueued = absl::Status()]() mutable -> absl::StatusOr<bool> {
        if (stream == nullptr) {
          FERRY_ASSIGN_OR_RETURN(stream, TakeStream());
          enqueued = enqueue(*stream);
        }
        // Wait even if `enqueue` failed, since the work that it had queued still runs.
        FERRY_ASSIGN_OR_RETURN(const bool drained, stream->IsIdle());
        if (!drained) return false;
        idle_streams_.push_back(std::move(stream));
        FERRY_RETURN_IF_ERROR(enqueued);
        return true;
      },
      std::move(done));
}

absl::StatusOr<std::unique_ptr<cuda::Stream>> Issuer::TakeStream() {
  FERRY_RETURN_IF_ERROR(gpu_.failure());
  if (idle_streams_.empty()) return gpu_.NewStream();
  std::unique_ptr<cuda::Stream> stream = std::move(idle_streams_.back());
  idle_streams_.pop_back();
  return stream;
}

void Issuer::Stop() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
    wake_.notify_one();
  }
  if (thread_.joinable()) thread_.join();
}

void Issuer::Work() {
  gpu_.MakeCurrent().IgnoreError();  // For NCCL. Our own calls would report the error again.
  std::list<Job> jobs;
  Clock::time_point last_change;
  for (MutexLock lock(mutex_);; lock.lock()) {
    // Spin before sleeping, since an op often submits its next job at once.
    Spin spin;
    for (bool again = jobs.empty(); again && arrived_.empty(); lock.lock()) {
      lock.unlock();
      again = spin.Again();
    }
    while (jobs.empty() && !stopping_ && arrived_.empty()) wake_.wait(lock);
    if (jobs.empty() && arrived_.empty()) return;
    if (const Clock::duration quiet = Clock::now() - last_change; quiet > kSpin) {
      wake_.wait_for(lock, std::min(quiet / 16, kLongestPause), [this] {
        mutex_.AssertHeld();
        return !arrived_.empty();
      });
    }
    const bool any_arrived = !arrived_.empty();
    jobs.splice(jobs.end(), arrived_);
    lock.unlock();
    if (Advance(jobs) || any_arrived) {
      last_change = Clock::now();
    } else {
      std::this_thread::yield();
    }
  }
}

// Polls each job once. Returns whether any job has ended.
bool Issuer::Advance(std::list<Job>& jobs) {
  return jobs.remove_if([this](Job& job) {
    const absl::StatusOr<bool> ended = job.step();
    if (ended.ok() && !*ended) return false;
    job.step = nullptr;
    std::exchange(job.done, nullptr)(ended.status());
    return true;
  }) > 0;
}

}  // namespace ferry::server
