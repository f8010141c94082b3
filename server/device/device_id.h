#pragma once

#include <compare>
#include <string>

#include "core/status.h"

namespace ferry::server {

struct DeviceId {
  enum class Kind { kCpu, kCuda };

  // "cpu" or "cuda:N". Empty means "cpu".
  static absl::StatusOr<DeviceId> Parse(absl::string_view text);
  std::string ToString() const;
  bool is_gpu() const { return kind == Kind::kCuda; }
  auto operator<=>(const DeviceId&) const = default;

  Kind kind = Kind::kCpu;
  int index = 0;
};

}  // namespace ferry::server
