// Internal: a state dict as one rank's shard.
#pragma once

#include <string>
#include <vector>

#include "client/cpp/weights.h"

namespace ferry::internal {

// Checks the options that decide what a shard holds.
absl::Status CheckPackingOptions(const PublishOptions& options);

struct Packing {
  // `ties` is FindTies(state). Arguments with the same key make the same packing.
  static absl::StatusOr<Packing> Of(const StateDict& state, const std::vector<int>& ties,
                                    const PublishOptions& options);
  static std::string KeyOf(const StateDict& state, const std::vector<int>& ties,
                           const PublishOptions& options);

  struct Slot {
    int entry;  // In the state dict, or past its end, among the options' files.
    int64_t offset;
    DType dtype;
  };

  std::string packed_layout;
  std::vector<Slot> slots;  // Tied entries share a slot.
  int64_t size_bytes = 0;
};

}  // namespace ferry::internal
