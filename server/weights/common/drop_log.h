#pragma once

#include <map>
#include <set>

#include "proto/stored.pb.h"
#include "server/runtime/ids.h"
#include "server/weights/common/model_name.h"

namespace ferry::server {

// Whether the drop names this model and label, and came after this serial. A drop also covers
// versions it does not list, since a restarted coordinator does not know absent daemons' versions.
bool Covers(const v1::Drop& drop, const ModelName& name, int64_t label, uint64_t serial);

// The drops that a daemon has heard of. All daemons keep them, and the coordinator merges their
// logs, so a drop holds for as long as any of them remembers it.
class DropLog {
 public:
  // The limit for drops that missed a holder, and separately for the others. The oldest go first.
  static constexpr size_t kCapacity = 1024;

  // False if the drop is already known, or is too old to keep.
  bool Add(const v1::Drop& drop);

  bool Lists(VersionId version_id) const { return ids_.contains(Raw(version_id)); }
  bool Covers(const ModelName& name, int64_t label, uint64_t serial) const;

  uint64_t last_serial() const { return last_serial_; }
  void CopyTo(google::protobuf::RepeatedPtrField<v1::Drop>& drops) const;

 private:
  using BySerial = std::map<std::pair<uint64_t, ModelName>, v1::Drop>;

  BySerial complete_;
  BySerial missed_a_holder_;
  std::multiset<uint64_t> ids_;  // The `version_ids` of all the drops.
  uint64_t last_serial_ = 0;
};

}  // namespace ferry::server
