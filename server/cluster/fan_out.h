// The tree in which a message that names every receiver reaches them, so that the coordinator's
// cost stays linear. The coordinator sends it to receivers 0 to 7, receiver 0 passes it on to 8 to
// 15, receiver 1 to 16 to 23, and so on. A receiver that it misses gets it from the coordinator.
#pragma once

#include <algorithm>
#include <ranges>

namespace ferry::server {

inline constexpr int kFanOut = 8;

inline bool HearsFromCoordinator(int receiver) { return receiver < kFanOut; }

inline auto ChildrenOf(int receiver, int receiver_count) {
  return std::views::iota(std::min(receiver_count, kFanOut * (receiver + 1)),
                          std::min(receiver_count, kFanOut * (receiver + 2)));
}

}  // namespace ferry::server
