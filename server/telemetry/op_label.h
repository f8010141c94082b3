#pragma once

#include <cstdint>
#include <optional>

#include "absl/strings/string_view.h"
#include "server/runtime/ids.h"

namespace ferry::server {

// What a trace says of an op, beside its name and its client.
struct OpLabel {
  absl::string_view subject;  // Its group or its model.
  int rank = -1;
  EpochId epoch_id = {};
  std::optional<uint64_t> sequence;
};

}  // namespace ferry::server
