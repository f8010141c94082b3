#include "client/cpp/internal/memory/janitor.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace ferry::internal {
namespace {

using Clock = std::chrono::steady_clock;
using Held = std::shared_ptr<void>;

constexpr std::chrono::seconds kAWhile(2);
constexpr std::chrono::seconds kLongestFlush(10);
constexpr std::chrono::milliseconds kRetryPause(100);

struct Janitor {
  // Never destroyed, like its thread.
  static Janitor& Get() {
    static Janitor& janitor = *new Janitor();
    return janitor;
  }

  bool IsIdle() const { return !sweeping && in_use.empty() && kept.empty(); }

  void Add(absl::FunctionRef<void()> insert, Held& held) {
    if (getpid() != process) {
      new Held(std::move(held));  // A forked child has neither the thread nor the driver.
      return;
    }
    const std::lock_guard lock(mutex);
    insert();
    if (!std::exchange(started, true)) std::thread(&Janitor::Work, this).detach();
    changed.notify_all();
  }

  void Work() {
    for (std::unique_lock lock(mutex);;) {
      changed.wait(lock, [this] { return !IsIdle(); });
      changed.wait_for(lock, kAWhile / 4, [this] { return !in_use.empty() || flush_count > 0; });
      auto due = std::exchange(in_use, {});
      std::vector<Held> expired;
      std::erase_if(kept, [&](const auto& entry) {
        if (flush_count == 0 && Clock::now() < entry.second + kAWhile) return false;
        expired.push_back(entry.first);
        return true;
      });
      sweeping = true;
      lock.unlock();
      expired.clear();
      // A GPU that has failed runs nothing more. One that is capturing a graph refuses for now.
      std::erase_if(due, [](const auto& entry) {
        return entry.first->Synchronize().ok() || !entry.first->failure().ok();
      });
      if (!due.empty()) std::this_thread::sleep_for(kRetryPause);
      lock.lock();
      for (auto& [gpu, held] : due) std::ranges::move(held, std::back_inserter(in_use[gpu]));
      sweeping = false;
      changed.notify_all();
    }
  }

  const pid_t process = getpid();
  std::mutex mutex;
  std::condition_variable changed;
  std::map<cuda::Gpu*, std::vector<Held>> in_use;
  std::map<Held, Clock::time_point> kept;  // Since when.
  int flush_count = 0;
  bool started = false;
  bool sweeping = false;
};

}  // namespace

void DropWhenIdle(cuda::Gpu& gpu, Held held) {
  Janitor& janitor = Janitor::Get();
  janitor.Add([&] { janitor.in_use[&gpu].push_back(std::move(held)); }, held);
}

void KeepAWhile(Held mapping) {
  Janitor& janitor = Janitor::Get();
  janitor.Add([&] { janitor.kept[mapping] = Clock::now(); }, mapping);
}

void FlushJanitor() {
  Janitor& janitor = Janitor::Get();
  std::unique_lock lock(janitor.mutex);
  ++janitor.flush_count;
  janitor.changed.notify_all();
  janitor.changed.wait_for(lock, kLongestFlush, [&] { return janitor.IsIdle(); });
  --janitor.flush_count;
}

}  // namespace ferry::internal
