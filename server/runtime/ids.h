// Ids as distinct types, so that one kind cannot be passed for another. `EpochId{number}` converts
// from a proto field, and Raw() back to one. The value 0, as in `EpochId{}`, means "none".
#pragma once

#include <cstdint>
#include <type_traits>

#include "proto/node.pb.h"

namespace ferry::server {

// One daemon process in the cluster. A restarted daemon has a new id.
enum class MemberId : uint64_t {};
// Unique in the cluster. Unlike the client's secret, it may be shown to others.
enum class ClientId : uint64_t {};
// Rises in the order in which the daemon accepts tasks.
enum class TaskId : uint64_t {};
// One membership of a group. A join, a recover and a shrink each form a new epoch.
enum class EpochId : uint64_t {};
// A client's place in a group, through all of its epochs. Clients know it as `group_id`.
enum class RankSlotId : uint64_t {};
// One attempt of a rank slot to enter the group's next epoch.
enum class ClaimId : uint64_t {};
// One rank's published part of a version. A cached copy that is served as a shard has one too.
enum class ShardId : uint64_t {};
// One version of a model: the checksum of its shards' ids. Neither its label nor its serial.
enum class VersionId : uint64_t {};

template <typename Id>
  requires std::is_same_v<std::underlying_type_t<Id>, uint64_t>
constexpr uint64_t Raw(Id id) {
  return static_cast<uint64_t>(id);
}

inline MemberId IdOf(const v1::Member& member) { return MemberId{member.id()}; }

}  // namespace ferry::server
