#pragma once

#include <cstdint>
#include <optional>

#include "absl/strings/string_view.h"

namespace ferry::server {

// What a trace says of an op, beside its name and its client.
struct OpLabel {
  absl::string_view subject;  // Its group or its model.
  int rank = -1;
  uint64_t epoch_id = 0;
  std::optional<uint64_t> sequence;
};

}  // namespace ferry::server
