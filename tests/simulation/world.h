// Simulated time, chance and network. Nothing here reads a clock or opens a socket, so a seed
// decides a whole run.
#pragma once

#include <map>
#include <random>
#include <string>

#include "absl/functional/any_invocable.h"
#include "server/weights/common/instant.h"
#include "server/weights/common/versions.h"

namespace ferry::simulation {

using server::Instant;
using server::Period;
using std::chrono::milliseconds;

inline constexpr int kNodeCount = 4;
inline constexpr milliseconds kPeerTimeout(1000);
inline constexpr milliseconds kRetryPause(100);

class World {
 public:
  World(uint64_t seed, bool is_verbose) : random_(seed), is_verbose_(is_verbose) {}

  Instant now() const { return now_; }
  void After(Period delay, absl::AnyInvocable<void()> event);
  // Stops early at a violation.
  void RunFor(Period period);

  uint64_t NewId() { return random_() | 1; }
  int Below(int bound) { return static_cast<int>(random_() % bound); }
  bool Chance(int percent) { return Below(100) < percent; }
  Period UpTo(int most_ms) { return std::chrono::microseconds(1 + Below(1000 * most_ms)); }

  template <typename... Args>
  void Trace(const absl::FormatSpec<Args...>& format, const Args&... args) {
    Record(absl::StrFormat(format, args...));
  }
  // Only the first counts.
  template <typename... Args>
  void Violate(int rule, const absl::FormatSpec<Args...>& format, const Args&... args) {
    if (!violation_.empty()) return;
    violation_ = absl::StrFormat("rule %d: %s", rule, absl::StrFormat(format, args...));
    Record(violation_);
  }
  const std::string& violation() const { return violation_; }
  // Of all that has been traced.
  uint64_t fingerprint() const { return fingerprint_; }

  // A node that is cut off reaches only itself. While the network is flaky, a request or its answer
  // may be lost, or come after its caller has given up and sent the next.
  std::array<bool, kNodeCount> is_cut_off = {};
  bool is_flaky = false;
  bool CanReach(int from, int to) const {
    return from == to || (!is_cut_off[from] && !is_cut_off[to]);
  }
  // `serve` runs at the other node. `reply` gets its answer, or Unavailable at the peer timeout.
  void Call(int from, int to, absl::AnyInvocable<void(server::WeightsReply)> serve,
            server::WeightsReply reply);

 private:
  void Record(const std::string& line);
  void Carry(int from, int to, absl::AnyInvocable<void()> arrive);

  std::mt19937_64 random_;
  const bool is_verbose_;
  Instant now_ = Instant() + std::chrono::hours(1);
  uint64_t event_count_ = 0;
  std::map<std::pair<Instant, uint64_t>, absl::AnyInvocable<void()>> events_;
  std::string violation_;
  uint64_t fingerprint_ = 0;
};

}  // namespace ferry::simulation
