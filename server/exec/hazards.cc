#include "server/exec/hazards.h"

#include <algorithm>

namespace ferry::server {

void Hazards::Add(TaskId id, const Op& op) {
  const auto add = [&](const Tensor& tensor, Use use) {
    ranges_.insert({{tensor.storage.get(), use, id},
                    {tensor.offset_bytes, tensor.offset_bytes + tensor.bytes()}});
  };
  for (const Tensor& tensor : op.reads) add(tensor, Use::kRead);
  for (const Tensor& tensor : op.writes) add(tensor, Use::kWrite);
}

void Hazards::Remove(TaskId id, const Op& op) {
  for (const Tensor& tensor : op.reads) ranges_.erase({tensor.storage.get(), Use::kRead, id});
  for (const Tensor& tensor : op.writes) ranges_.erase({tensor.storage.get(), Use::kWrite, id});
}

TaskId Hazards::FindBlocker(const Op& op, TaskId below) const {
  TaskId newest = {};
  for (const Tensor& tensor : op.reads) {
    newest = std::max(newest, FindUser(tensor, Use::kWrite, below));
  }
  for (const Tensor& tensor : op.writes) {
    newest = std::max(
        {newest, FindUser(tensor, Use::kWrite, below), FindUser(tensor, Use::kRead, below)});
  }
  return newest;
}

TaskId Hazards::FindUser(const Tensor& tensor, Use use, TaskId below) const {
  const int64_t begin = tensor.offset_bytes;
  const int64_t end = begin + tensor.bytes();
  const auto oldest = ranges_.lower_bound({tensor.storage.get(), use, TaskId{}});
  for (auto user = ranges_.lower_bound({tensor.storage.get(), use, below}); user != oldest;) {
    const auto& [key, range] = *--user;
    if (std::max(begin, range.first) < std::min(end, range.second)) return std::get<TaskId>(key);
  }
  return {};
}

}  // namespace ferry::server
