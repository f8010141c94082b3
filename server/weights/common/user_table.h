// A model's *users* are the daemons that have published or fetched it. They can serve it to their
// own node with no coordinator, so a drop is complete only once it has reached them all.
#pragma once

#include <map>

#include "proto/stored.pb.h"
#include "server/weights/common/model_name.h"
#include "server/weights/common/versions.h"

namespace ferry::server {

// The users that the coordinator has announced, kept for the next coordinator.
class UserTable {
 public:
  void Apply(const v1::ModelUser& user) {
    const std::pair key(ModelName::Of(user), IdOf(user));
    user.is_gone() ? void(users_.erase(key)) : void(users_[key] = user);
  }

  void CopyTo(google::protobuf::RepeatedPtrField<v1::ModelUser>& users) const {
    for (const auto& [key, user] : users_) *users.Add() = user;
  }

 private:
  std::map<std::pair<ModelName, MemberId>, v1::ModelUser> users_;
};

}  // namespace ferry::server
