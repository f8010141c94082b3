#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>

namespace ferry::server {

// The free ranges of several arenas. It finds the best fit, and merges neighbours.
class FreeList {
 public:
  struct Place {
    auto operator<=>(const Place&) const = default;
    uint64_t arena_id;
    int64_t offset;
  };

  struct Range {
    Place place;
    int64_t size;
  };

  void Add(Place place, int64_t size);

  // Takes the smallest range whose size is in [smallest, largest].
  std::optional<Range> TakeWhole(int64_t smallest, int64_t largest);

  // Takes `size` bytes from the start of the smallest range that has them.
  std::optional<Range> Take(int64_t size);

  // Requires that the arena is one free range.
  void RemoveArena(uint64_t arena_id) { Erase(by_place_.find({arena_id, 0})); }

 private:
  using Ranges = std::map<Place, int64_t>;
  void Erase(Ranges::iterator range);

  Ranges by_place_;
  std::set<std::pair<int64_t, Place>> by_size_;
};

}  // namespace ferry::server
