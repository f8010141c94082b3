#pragma once

#include <list>
#include <memory>
#include <set>
#include <stop_token>

#include "core/mutex.h"
#include "server/runtime/strand.h"

namespace ferry::server {

// Runs work that may block on a bounded number of threads, in order. Queued work holds no thread.
// Thread-safe. Stop the BlockingPool before destroying the queue.
class WorkQueue {
 public:
  WorkQueue(BlockingPool& threads, int width)
      : threads_(threads), width_(width), stopped_(threads) {}

  // Work with the same `key`, unless that is 0, runs one at a time. After a stop request, the work
  // runs at once and out of turn, and must then return without blocking.
  void Run(uint64_t key, const std::stop_token& stop, absl::AnyInvocable<void()> work);

 private:
  struct Item;

  void RunOutOfTurn(const std::shared_ptr<Item>& item);
  std::shared_ptr<Item> TakeNext() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Work(std::shared_ptr<Item> item);

  BlockingPool& threads_;
  const int width_;
  const Strand stopped_;

  Mutex mutex_;
  std::list<std::shared_ptr<Item>> waiting_ ABSL_GUARDED_BY(mutex_);
  std::multiset<uint64_t> running_ ABSL_GUARDED_BY(mutex_);  // Keys of the running work.
};

}  // namespace ferry::server
