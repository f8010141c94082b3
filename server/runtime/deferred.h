#pragma once

#include <vector>

#include "absl/functional/any_invocable.h"

namespace ferry::server {

// Runs callbacks, in order, when it goes out of scope. Declared before a lock guard, it lets code
// decide under the lock what to call once the lock is released.
class Deferred {
 public:
  Deferred() = default;
  Deferred(const Deferred&) = delete;
  ~Deferred() {
    for (auto& callback : callbacks_) callback();
  }

  void Add(absl::AnyInvocable<void()> callback) { callbacks_.push_back(std::move(callback)); }

  // Calls `reply(value)`.
  template <typename Callback, typename Value>
  void Reply(Callback reply, Value value) {
    Add([reply = std::move(reply), value = std::move(value)]() mutable {
      reply(std::move(value));
    });
  }

 private:
  std::vector<absl::AnyInvocable<void()>> callbacks_;
};

}  // namespace ferry::server
