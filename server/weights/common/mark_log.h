// A *mark* is what a user has said about a committed version: a tag, or a rollback to it.
//
// All daemons keep the marks, and the coordinator merges their logs, as it does with drops. A
// holder says its marks before it reports its versions, so no coordinator evicts a tagged version
// for not knowing the tag. A mark ends only by a removal that names that very mark. So if two
// coordinators have each given a tag to another version, both versions stay.
#pragma once

#include <map>
#include <tuple>
#include <vector>

#include "proto/stored.pb.h"
#include "server/weights/common/model_name.h"
#include "server/weights/common/versions.h"

namespace ferry::server {

inline bool IsRollback(const v1::Mark& mark) { return mark.tag().empty(); }

// The manifest under its latest rollback among `marks`, or the same pointer if it has none. It
// keeps its run: a reader that waits for a step of the current run must not get another run's.
ManifestPointer WithRollback(ManifestPointer manifest, const std::vector<v1::Mark>& marks);

class MarkLog {
 public:
  // The oldest go first. A forgotten removal can at worst bring a tag back.
  static constexpr size_t kMostRemovals = 1024;
  static constexpr size_t kMostRollbacksOfAModel = 64;

  // Takes a mark or its removal, in any order. False if that changes nothing.
  bool Add(const v1::Mark& mark);

  // The marks that hold, by ascending serial.
  std::vector<v1::Mark> Of(const ModelName& name) const;
  int tag_count() const;

  // With the removals.
  void CopyTo(google::protobuf::RepeatedPtrField<v1::Mark>& marks) const;

 private:
  using Key = std::tuple<ModelName, uint64_t, VersionId>;
  static Key KeyOf(const v1::Mark& mark) {
    return {ModelName::Of(mark), mark.serial(), IdOf(mark)};
  }

  std::map<Key, v1::Mark> holding_;
  std::map<Key, v1::Mark> removed_;
};

}  // namespace ferry::server
