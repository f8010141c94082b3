// The coordinator's record of each model's *users*: the daemons that have published or fetched it,
// all of which a drop must reach. A user that is cut off cannot report to the next coordinator, so
// *keepers* remember the users: the coordinator's own daemon, and a few of the model's holders.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <vector>

#include "absl/functional/function_ref.h"
#include "proto/peer_weights.pb.h"
#include "server/weights/common/versions.h"

namespace ferry::server {

inline v1::Member MemberOf(const v1::ModelUser& user) {
  v1::Member member;
  member.set_id(user.id());
  member.set_name(user.name());
  member.set_address(user.address());
  return member;
}

// Has no thread, clock or lock of its own. Sends each change to the keepers through `tell`.
class Users {
 public:
  using Tell = std::function<void(MemberId keeper_id, const v1::ModelUser&)>;

  // The coordinator's own daemon is never a user here, since it ends with the coordinator.
  Users(MemberId own_id, Tell tell) : own_id_(own_id), tell_(std::move(tell)) {}

  void Add(const ModelName& name, const v1::Member& member);
  // Adds a user that had stopped answering an earlier coordinator.
  void AddSilent(const v1::ModelUser& user);
  // Such a user is remembered after it has exited, so that a restarted coordinator can tell a model
  // whose nodes are down from one that was never saved.
  void NoteFiles(const ModelName& name, MemberId member_id, uint64_t serial);
  void ForgetFiles(const ModelName& name);
  // For a daemon that has records from an earlier coordinator, which must not go stale.
  void AddKeeper(const ModelName& name, MemberId keeper_id);
  // Makes the holder a keeper if there are too few, now or when a keeper is lost.
  void AddHolder(const ModelName& name, MemberId holder_id);
  std::vector<v1::ModelUser> Of(const ModelName& name) const;
  // Call when the member has dropped everything that it had of the model.
  void Forget(const ModelName& name, MemberId member_id);

  // Whether a restarted coordinator that learns of `version` will also learn of this user, from its
  // own disk or from a holder. kSoon: it will once a keeper acknowledges an update in flight.
  enum class Memory { kWill, kSoon, kWillNot };
  Memory MemoryOf(const ModelName& name, MemberId member_id, const v1::Found& version,
                  absl::FunctionRef<bool(MemberId)> is_holder) const;
  // A keeper has acknowledged `user`. Returns whether MemoryOf() may have changed.
  bool OnTold(MemberId keeper_id, const v1::ModelUser& user, bool is_on_disk);

  // On a Hello: the member is no longer silent, and silent users with its node name have exited.
  void OnGreeted(const v1::Member& member);
  // `silent_after` is the last serial when the member fell silent, or 0 if it has exited.
  void OnMemberLost(MemberId member_id, uint64_t silent_after,
                    absl::FunctionRef<int64_t(const ModelName&)> highest_label);

 private:
  struct Entry {
    v1::ModelUser user;
    std::set<MemberId> told;  // Keepers that have acknowledged. Unused once on our disk.
    bool is_on_own_disk = false;
  };
  struct Model {
    std::map<MemberId, Entry> entries;
    std::set<MemberId> keeper_ids;
    std::set<MemberId> spare_ids;  // Holders that are not keepers.
  };

  void AddKeeper(Model& model, MemberId keeper_id);
  void FillKeepers(Model& model);
  void Announce(Model& model, const v1::ModelUser& user);
  void BoundSilent(Model& model);
  void OnExited(Model& model, MemberId member_id);
  void Remove(Model& model, MemberId member_id);

  const MemberId own_id_;
  const Tell tell_;
  std::map<ModelName, Model> models_;
};

}  // namespace ferry::server
