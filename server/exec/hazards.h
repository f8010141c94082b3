#pragma once

#include <cstdint>
#include <map>
#include <tuple>

#include "server/exec/op.h"
#include "server/runtime/ids.h"

namespace ferry::server {

// The bytes that a client's unfinished tasks read and write. They are indexed by storage, so that a
// task pays only for those that share its memory, and a reader only for the writers among them.
class Hazards {
 public:
  void Add(TaskId id, const Op& op);
  void Remove(TaskId id, const Op& op);

  // The newest task older than `below` whose bytes overlap the op's where either writes, or 0.
  TaskId FindBlocker(const Op& op, TaskId below) const;

 private:
  enum class Use { kRead, kWrite };

  TaskId FindUser(const Tensor& tensor, Use use, TaskId below) const;

  // Each value is a byte range [first, second).
  std::multimap<std::tuple<const Storage*, Use, TaskId>, std::pair<int64_t, int64_t>> ranges_;
};

}  // namespace ferry::server
