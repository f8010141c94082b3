#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>

#include "core/status.h"

namespace ferry::server {

// A limit on bytes. Shared memory has none of its own, and running out of it would get the daemon
// killed. Any thread may use it; it must outlive its charges.
class Budget {
 public:
  // Bytes that count against the limit until this is destroyed.
  class Charge {
   public:
    Charge() = default;
    Charge(Charge&& other) noexcept
        : budget_(std::exchange(other.budget_, nullptr)), bytes_(other.bytes_) {}
    Charge& operator=(Charge other) noexcept {
      std::swap(budget_, other.budget_);
      std::swap(bytes_, other.bytes_);
      return *this;
    }
    ~Charge() {
      if (budget_ != nullptr) budget_->reserved_ -= bytes_;
    }

   private:
    friend class Budget;
    Charge(Budget* budget, int64_t bytes) : budget_(budget), bytes_(bytes) {}

    Budget* budget_ = nullptr;
    int64_t bytes_ = 0;
  };

  // `name` and `remedy` go into the error. `reclaim`, if given, drops charges that are only caches.
  Budget(int64_t limit, std::string name, std::string remedy, std::function<void()> reclaim = {})
      : limit_(limit),
        name_(std::move(name)),
        remedy_(std::move(remedy)),
        reclaim_(std::move(reclaim)) {}

  // Frees caches that are costly to rebuild. Used only if `reclaim` does not free enough.
  struct Evictor {
    std::function<int64_t()> evictable_bytes;
    std::function<bool()> evict_one;  // False if there is none.
  };
  // Call before the first Reserve().
  void EvictWith(Evictor evictor) { evictor_ = std::move(evictor); }

  // ResourceExhausted if the bytes do not fit, even after reclaiming. Nothing is evicted then.
  enum class Evict { kIfNeeded, kNever };
  absl::StatusOr<Charge> Reserve(int64_t bytes, Evict evict = Evict::kIfNeeded);

  // For bytes that are in use already, whether they fit or not.
  Charge Overdraw(int64_t bytes) {
    reserved_ += bytes;
    return {this, bytes};
  }

  // Drops caches. For when the device runs out of memory before the limit is reached.
  void Reclaim() const {
    if (reclaim_) reclaim_();
  }

  int64_t limit() const { return limit_; }
  int64_t reserved() const { return reserved_; }

 private:
  bool TryReserve(int64_t bytes);

  const int64_t limit_;
  const std::string name_;
  const std::string remedy_;
  const std::function<void()> reclaim_;
  Evictor evictor_;
  std::atomic<int64_t> reserved_ = 0;
};

}  // namespace ferry::server
