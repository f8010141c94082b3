// From a transfer plan to the orders that fill one copy. Pure functions.
#pragma once

#include <memory>
#include <vector>

#include "plan/transfer.h"
#include "server/weights/common/order.h"
#include "server/weights/spec/target.h"
#include "server/weights/spec/tiler.h"

namespace ferry::server {

struct Leg {
  // The source that stands for this node's other copies.
  static constexpr int kSiblings = -1;

  int node = 0;
  Order order;
  std::string serialized_order;
  std::vector<Landing> landings;  // For each tile.
};

// What a target takes from the version's ranks, if this node has no other copy.
struct CopyPlan {
  // `node` is the reader's, as `version` numbers them. InvalidArgument if the ranks lack some of
  // it.
  static absl::StatusOr<CopyPlan> Make(std::shared_ptr<const VersionLayout> version, Target target,
                                       int node);

  // About how many bytes it takes itself.
  int64_t footprint() const;

  std::shared_ptr<const VersionLayout> version;
  int node = 0;
  Target target;  // With no list of tensors: they are the version's.
  std::vector<Transfer> transfers;
  std::vector<int> source_nodes;  // Those that they read, ascending.
};

// What any of the `siblings` has is taken from there and not from another node. A node may have
// several legs.
absl::StatusOr<std::vector<Leg>> Route(const CopyPlan& plan,
                                       const std::vector<const Target*>& siblings,
                                       int64_t parcel_bytes);

}  // namespace ferry::server
