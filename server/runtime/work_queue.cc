#include "server/runtime/work_queue.h"

#include <algorithm>
#include <functional>
#include <optional>

namespace ferry::server {

struct WorkQueue::Item {
  uint64_t key = 0;
  absl::AnyInvocable<void()> work;
  bool is_taken = false;
  std::optional<std::stop_callback<std::function<void()>>> on_stop;
};

void WorkQueue::Run(uint64_t key, const std::stop_token& stop, absl::AnyInvocable<void()> work) {
  const auto item = std::make_shared<Item>(key, std::move(work));
  item->on_stop.emplace(stop, [this, weak = std::weak_ptr(item)] {
    if (const std::shared_ptr<Item> live = weak.lock()) RunOutOfTurn(live);
  });
  const MutexLock lock(mutex_);
  if (item->is_taken) return;
  waiting_.push_back(item);
  if (std::shared_ptr<Item> next = TakeNext()) {
    threads_.Run([this, next = std::move(next)]() mutable { Work(std::move(next)); });
  }
}

void WorkQueue::RunOutOfTurn(const std::shared_ptr<Item>& item) {
  const MutexLock lock(mutex_);
  if (std::exchange(item->is_taken, true)) return;
  waiting_.remove(item);
  stopped_.Run(std::move(item->work));
}

std::shared_ptr<WorkQueue::Item> WorkQueue::TakeNext() {
  if (std::ssize(running_) >= width_) return nullptr;
  const auto next = std::ranges::find_if(waiting_, [&](const auto& item) {
    mutex_.AssertHeld();
    return item->key == 0 || !running_.contains(item->key);
  });
  if (next == waiting_.end()) return nullptr;
  std::shared_ptr<Item> item = std::move(*next);
  waiting_.erase(next);
  item->is_taken = true;
  running_.insert(item->key);
  return item;
}

void WorkQueue::Work(std::shared_ptr<Item> item) {
  while (item != nullptr) {
    const uint64_t key = item->key;
    std::exchange(item->work, nullptr)();
    item = nullptr;  // Unlocked, since its stop callback may be waiting for the lock.
    const MutexLock lock(mutex_);
    running_.erase(running_.find(key));
    item = TakeNext();
  }
}

}  // namespace ferry::server
