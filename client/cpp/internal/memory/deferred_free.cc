#include "client/cpp/internal/memory/deferred_free.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <map>
#include <thread>
#include <utility>
#include <vector>

#include "core/mutex.h"

namespace ferry::internal {
namespace {

using Clock = std::chrono::steady_clock;
using Held = std::shared_ptr<void>;

constexpr std::chrono::seconds kAWhile(2);
constexpr std::chrono::seconds kLongestFlush(10);
constexpr std::chrono::milliseconds kRetryPause(100);

struct DeferredFree {
  // Never destroyed, like its thread.
  static DeferredFree& Get() {
    static DeferredFree& deferred = *new DeferredFree();
    return deferred;
  }

  bool IsIdle() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    return !sweeping && in_use.empty() && kept.empty();
  }

  void Add(absl::FunctionRef<void()> insert, Held& held) {
    if (getpid() != process) {
      new Held(std::move(held));  // A forked child has neither the thread nor the driver.
      return;
    }
    const MutexLock lock(mutex);
    insert();
    if (!std::exchange(started, true)) std::thread(&DeferredFree::Work, this).detach();
    changed.notify_all();
  }

  void Work() {
    for (MutexLock lock(mutex);;) {
      while (IsIdle()) changed.wait(lock);
      changed.wait_for(lock, kAWhile / 4, [this] {
        mutex.AssertHeld();
        return !in_use.empty() || flush_count > 0;
      });
      auto due = std::exchange(in_use, {});
      std::vector<Held> expired;
      std::erase_if(kept, [&](const auto& entry) {
        mutex.AssertHeld();
        if (flush_count == 0 && Clock::now() < entry.second + kAWhile) return false;
        expired.push_back(entry.first);
        return true;
      });
      sweeping = true;
      lock.unlock();
      expired.clear();
      // A failed GPU runs nothing more, so free its memory. During a graph capture, retry later.
      std::erase_if(due, [](const auto& entry) {
        return entry.first == nullptr || entry.first->Synchronize().ok() ||
               !entry.first->failure().ok();
      });
      if (!due.empty()) std::this_thread::sleep_for(kRetryPause);
      lock.lock();
      for (auto& [gpu, held] : due) std::ranges::move(held, std::back_inserter(in_use[gpu]));
      sweeping = false;
      changed.notify_all();
    }
  }

  const pid_t process = getpid();
  Mutex mutex;
  std::condition_variable changed;
  std::map<cuda::Gpu*, std::vector<Held>> in_use ABSL_GUARDED_BY(mutex);
  std::map<Held, Clock::time_point> kept ABSL_GUARDED_BY(mutex);  // With last use.
  int flush_count ABSL_GUARDED_BY(mutex) = 0;
  bool started ABSL_GUARDED_BY(mutex) = false;
  bool sweeping ABSL_GUARDED_BY(mutex) = false;
};

// With no GPU, there is nothing to wait for.
void DropAfter(cuda::Gpu* gpu, Held held) {
  DeferredFree& deferred = DeferredFree::Get();
  deferred.Add(
      [&] {
        deferred.mutex.AssertHeld();
        deferred.in_use[gpu].push_back(std::move(held));
      },
      held);
}

}  // namespace

void DropWhenIdle(cuda::Gpu& gpu, Held held) { DropAfter(&gpu, std::move(held)); }

void DropSoon(Held held) { DropAfter(nullptr, std::move(held)); }

void KeepAWhile(Held mapping) {
  DeferredFree& deferred = DeferredFree::Get();
  deferred.Add(
      [&] {
        deferred.mutex.AssertHeld();
        deferred.kept[mapping] = Clock::now();
      },
      mapping);
}

void FlushDeferredFrees() {
  DeferredFree& deferred = DeferredFree::Get();
  MutexLock lock(deferred.mutex);
  ++deferred.flush_count;
  deferred.changed.notify_all();
  deferred.changed.wait_for(lock, kLongestFlush, [&] {
    deferred.mutex.AssertHeld();
    return deferred.IsIdle();
  });
  --deferred.flush_count;
}

}  // namespace ferry::internal
