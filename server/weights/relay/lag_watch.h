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
// first case, and D by a probe of B in the second. The nodes after D just wait.
class LagWatch {
 public:
  // Rates are in bytes of copies for each window, which lasts a quarter of the peer timeout.
  struct Window {
    int64_t node_rate = 0;  // Of all this node's fills, since they share its link.
    int64_t own_rate = 0;
    int64_t missing_bytes = 0;
    int hops_from_backlog = 0;
  };

  // Call at the end of each window.
  bool WantsProbe(const Window& window) {
    const auto rate = static_cast<double>(window.node_rate);
    if (probed_rate_)
      lag_ = std::max(0.0, lag_ + (rate == 0 ? 1 : 1 - rate / std::max(*probed_rate_, 1.0)));
    const bool is_due = probed_rate_ ? lag_ >= kLongestLag : has_warmed_up_;
    has_warmed_up_ = true;
    if (!is_due || window.hops_from_backlog > 1 || window.missing_bytes <= window.own_rate)
      return false;
    probed_rate_ = rate;
    lag_ = 0;
    return true;
  }

  // `rate` is of the filler and the fills together, during the probe.
  bool IsWorthLeaving(double rate) const { return rate > 1.5 * probed_rate_.value_or(rate); }

 private:
  static constexpr double kLongestLag = 0.75;

  bool has_warmed_up_ = false;
  std::optional<double> probed_rate_;  // In the window before the last probe.
  double lag_ = 0;                     // In windows, behind that rate.
};

}  // namespace ferry::server
