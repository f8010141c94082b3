#include "server/runtime/blocking_pool.h"

#include <chrono>
#include <system_error>
#include <thread>

#include "server/runtime/log.h"

namespace ferry::server {

void BlockingPool::Run(absl::AnyInvocable<void()> work) {
  const MutexLock lock(mutex_);
  queue_.push_back(std::move(work));
  if (queue_.size() <= idle_count_) return wake_.notify_one();
  try {
    std::thread(&BlockingPool::Work, this).detach();
    ++thread_count_;
    ++idle_count_;
  } catch (const std::system_error& error) {
    LogWarning("cannot start a thread (%s), so work waits for a free one", error.what());
  }
}

void BlockingPool::Stop() {
  MutexLock lock(mutex_);
  stopping_ = true;
  wake_.notify_all();
  while (thread_count_ != 0) exited_.wait(lock);
}

void BlockingPool::Work() {
  MutexLock lock(mutex_);
  while (true) {
    wake_.wait_for(lock, std::chrono::seconds(10), [this] {
      mutex_.AssertHeld();
      return stopping_ || !queue_.empty();
    });
    --idle_count_;
    if (queue_.empty()) break;
    absl::AnyInvocable<void()> work = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    std::exchange(work, nullptr)();
    lock.lock();
    ++idle_count_;
  }
  --thread_count_;
  exited_.notify_all();
}

}  // namespace ferry::server
