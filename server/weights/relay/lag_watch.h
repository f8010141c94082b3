#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

namespace ferry::server {

// Decides when a child should leave a relay that works, but slowly.
//
// A child cannot tell a slow relay from a slow network by its rate alone. So it *probes*: for a
// moment it also takes filler from the relay's own source, and leaves if it then receives much
// more. Probes cost bandwidth, so only the two nodes behind a link with a backlog make them. In
//
//   A -> B -> C -> D
//
// a backlog at B means that B sends slowly or C receives slowly. C gains by a probe of A in the
// first case, and D by a probe of B in the second. The nodes after D just wait. Since the
// probed node may be slow too, one that has gained nothing by the next window probes a holder. A
// probe can be unlucky, so it is repeated, ever more seldom, and at once if the rate falls.
class LagWatch {
 public:
  // Rates are in bytes of copies for each window, which lasts a quarter of the peer timeout.
  struct Window {
    int64_t node_rate = 0;  // Of all this node's fills, since they share its link.
    int64_t own_rate = 0;
    int64_t missing_bytes = 0;
    int hops_from_backlog = 0;
  };

  enum class Probe { kNone, kUpstream, kHolder };

  // Call at the end of each window.
  Probe WantedProbe(const Window& window) {
    const auto rate = static_cast<double>(window.node_rate);
    if (probed_rate_) lag_ = std::max(0.0, lag_ + 1 - rate / std::max(*probed_rate_, 1.0));
    const bool is_due = --windows_to_probe_ <= 0 || lag_ >= kLongestLag;
    const bool is_still_slow =
        last_probe_ == Probe::kUpstream && rate <= kGain * probed_rate_.value_or(0);
    last_probe_ = Probe::kNone;
    if (!(is_due || is_still_slow) || window.hops_from_backlog > 1 ||
        window.missing_bytes <= window.own_rate) {
      return last_probe_;
    }
    probed_rate_ = rate;
    lag_ = 0;
    windows_to_probe_ = pause_ = std::min(2 * pause_, kLongestPause);
    return last_probe_ = is_still_slow ? Probe::kHolder : Probe::kUpstream;
  }

  // `during` is the rate of the filler and the fills together. `after` is that of the fills just
  // after the probe, in case the whole network has become faster.
  bool IsWorthLeaving(double during, int64_t after) const {
    return during > kGain * std::max(probed_rate_.value_or(during), static_cast<double>(after));
  }

 private:
  static constexpr double kGain = 1.5;
  static constexpr double kLongestLag = 0.75;
  static constexpr int kLongestPause = 64;

  int pause_ = 2;  // In windows.
  int windows_to_probe_ = pause_;
  Probe last_probe_ = Probe::kNone;
  std::optional<double> probed_rate_;  // In the window before the last probe.
  double lag_ = 0;                     // In windows, behind that rate.
};

}  // namespace ferry::server
