// The coordinator's record of who uses each model; see common/user_table.h. A user that is cut off
// cannot introduce itself to the next coordinator, so *keepers* remember it: the coordinator's own
// daemon, and the model's holders.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <vector>

#include "absl/functional/function_ref.h"
#include "proto/peer_weights.pb.h"
#include "server/weights/common/user_table.h"

namespace ferry::server {

// It has no thread, clock or lock of its own. What the keepers must hear of goes to `tell`.
class Users {
 public:
  using Tell = std::function<void(uint64_t keeper_id, const v1::ModelUser&)>;

  // The coordinator's own daemon is never a user here, since it ends with the coordinator.
  Users(uint64_t own_id, Tell tell) : own_id_(own_id), tell_(std::move(tell)) {}

  void Add(const ModelName& name, const v1::Member& member);
  // One that an earlier coordinator has found silent.
  void AddSilent(const v1::ModelUser& user);
  void AddKeeper(const ModelName& name, uint64_t keeper_id);
  std::vector<v1::ModelUser> Of(const ModelName& name) const;
  // It has dropped all that it had of the model.
  void Forget(const ModelName& name, uint64_t member_id);

  // Whether the next coordinator will hear of the user, if it hears of the version: from its own
  // disk, or from one of the version's holders.
  enum class Memory { kWill, kSoon, kWillNot };
  Memory MemoryOf(const ModelName& name, uint64_t member_id, const v1::Found& version) const;
  // Returns whether that is news.
  bool OnTold(uint64_t keeper_id, const v1::ModelUser& user, bool is_on_disk);

  // It is silent no more, and its node's earlier daemon has ended.
  void OnGreeted(const v1::Member& member);
  // `silent_after` is 0 if it is known to have ended.
  void OnMemberLost(uint64_t member_id, uint64_t silent_after,
                    absl::FunctionRef<int64_t(const ModelName&)> highest_label);

 private:
  struct Entry {
    v1::ModelUser user;
    std::set<uint64_t> told;  // Keepers, until it is on the disk.
    bool is_on_own_disk = false;
  };
  struct Model {
    std::map<uint64_t, Entry> entries;  // By member.
    std::set<uint64_t> keeper_ids;
  };

  void Announce(Model& model, const v1::ModelUser& user);
  void BoundSilent(Model& model);
  void Remove(Model& model, uint64_t member_id);

  const uint64_t own_id_;
  const Tell tell_;
  std::map<ModelName, Model> models_;
};

}  // namespace ferry::server
