#include "server/runtime/thread_pool.h"

#include <sched.h>

#include <algorithm>

namespace ferry::server {
namespace {

int UsableCores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) == 0) return CPU_COUNT(&cores);
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

}  // namespace

ThreadPool::ThreadPool(int thread_count)
    : thread_count_(thread_count > 0 ? thread_count : UsableCores()) {
  for (int i = 0; i < thread_count_; ++i) threads_.emplace_back([this] { Work(); });
}

void ThreadPool::ParallelFor(int64_t chunk_count, absl::AnyInvocable<void(int64_t) const> body,
                             absl::AnyInvocable<void()> done) {
  if (chunk_count == 0) return done();
  auto job = std::make_shared<Job>(Job{std::move(body), std::move(done), chunk_count, chunk_count});
  {
    const MutexLock lock(mutex_);
    jobs_.push_back(std::move(job));
  }
  for (int64_t i = 0; i < std::min<int64_t>(chunk_count, thread_count_); ++i) wake_.notify_one();
}

void ThreadPool::Run(absl::AnyInvocable<void()> work) {
  ParallelFor(1, [](int64_t) {}, std::move(work));
}

void ThreadPool::Stop() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  threads_.clear();
}

void ThreadPool::Work() {
  MutexLock lock(mutex_);
  while (true) {
    while (!stopping_ && jobs_.empty()) wake_.wait(lock);
    if (jobs_.empty()) return;
    const std::shared_ptr<Job> job = std::move(jobs_.front());
    jobs_.pop_front();
    const int64_t chunk = job->next_chunk++;
    if (--job->unstarted > 0) jobs_.push_back(job);

    lock.unlock();
    job->body(chunk);
    lock.lock();
    if (--job->unfinished > 0) continue;

    lock.unlock();
    job->body = nullptr;
    std::exchange(job->done, nullptr)();
    lock.lock();
  }
}

}  // namespace ferry::server
