#pragma once

#include <memory>

#include "server/device/device.h"

namespace ferry::server {

absl::StatusOr<std::unique_ptr<Arena>> NewMemfdArena(int64_t bytes, Protection protection);

}  // namespace ferry::server
