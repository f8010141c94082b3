// The coordinator's record of the live readers, with the version that each has applied. A daemon
// says all of its own in its Hello, and then each change. Has no thread, clock or lock of its own.
#pragma once

#include <map>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "server/weights/common/drop_log.h"
#include "server/weights/common/model_name.h"
#include "server/weights/common/versions.h"

namespace ferry::server {

class ReaderTable {
 public:
  // Adds, changes or, with a serial of 0, removes a reader.
  void Set(const v1::Member& member, const v1::ClientReader& state);
  // Returns the models that have lost a reader.
  std::set<ModelName> RemoveAllOf(MemberId member_id);

  // Whether `count` readers have this serial or a later one, and not a version that was dropped. A
  // count of 0 means all, but not none.
  bool HasEnough(const ModelName& name, uint64_t serial, int count, const DropLog& drops) const;

  // By model and name. An empty model means all of the namespace's.
  std::vector<v1::Reader> List(const ModelName& name) const;

 private:
  using Key = std::tuple<MemberId, ClientId, std::string>;
  struct Model {
    std::map<Key, v1::Reader> readers;
    // So that a waiter's check after each change does not go through all readers.
    std::map<std::pair<uint64_t, int64_t>, int> counts_by_serial_and_label;
  };

  void Remove(const ModelName& name, const Key& key);

  std::map<ModelName, Model> models_;
};

}  // namespace ferry::server
