#include "server/memory/free_list.h"

namespace ferry::server {

void FreeList::Add(Place place, int64_t size) {
  if (const auto after = by_place_.find({place.arena_id, place.offset + size});
      after != by_place_.end()) {
    size += after->second;
    Erase(after);
  }
  if (auto before = by_place_.lower_bound(place); before != by_place_.begin()) {
    --before;
    if (place == Place{before->first.arena_id, before->first.offset + before->second}) {
      place = before->first;
      size += before->second;
      Erase(before);
    }
  }
  by_place_.emplace(place, size);
  by_size_.emplace(size, place);
}

std::optional<FreeList::Range> FreeList::TakeWhole(int64_t smallest, int64_t largest) {
  const auto best = by_size_.lower_bound({smallest, Place{0, 0}});
  if (best == by_size_.end() || best->first > largest) return std::nullopt;
  const Range range = {best->second, best->first};
  Erase(by_place_.find(range.place));
  return range;
}

std::optional<FreeList::Range> FreeList::Take(int64_t size) {
  std::optional<Range> range = TakeWhole(size, INT64_MAX);
  if (range && range->size > size) {
    Add({range->place.arena_id, range->place.offset + size}, range->size - size);
    range->size = size;
  }
  return range;
}

void FreeList::Erase(Ranges::iterator range) {
  by_size_.erase({range->second, range->first});
  by_place_.erase(range);
}

}  // namespace ferry::server
