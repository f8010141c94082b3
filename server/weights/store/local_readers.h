// The readers among one daemon's clients, with the version that each has applied.
#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "server/weights/common/model_name.h"
#include "server/weights/common/versions.h"

namespace ferry::server {

// For one caller at a time. Methods that change it return the changes, for the coordinator.
class LocalReaders {
 public:
  using Changes = std::vector<v1::ClientReader>;

  // Past this, a client's reader with the oldest version gives way to a new one.
  static constexpr size_t kMostOfAClient = 1024;

  // A serial of 0 removes the reader. ResourceExhausted if the daemon has kMaxReaders.
  absl::StatusOr<Changes> Set(const v1::ClientReader& state);
  Changes OnClientEnded(ClientId client_id);

  // From the client's first Set() until it has ended.
  bool HasClient(ClientId client_id) const { return clients_.contains(client_id); }

  // Brings a change up to date, so that a retry cannot undo a later one.
  void Refresh(v1::ClientReader& state) const;

  std::vector<v1::ClientReader> All() const;

 private:
  using Key = std::pair<ModelName, std::string>;
  static Key KeyOf(const v1::ClientReader& state) {
    return {ModelName::Of(state.reader()), state.reader().name()};
  }

  std::map<ClientId, std::map<Key, v1::ClientReader>> clients_;
  int64_t count_ = 0;
};

}  // namespace ferry::server
