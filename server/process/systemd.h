#pragma once

#include "absl/strings/string_view.h"

namespace ferry::server {

// Sends a state, as in "READY=1", if systemd has started this process and wants to know.
void NotifySystemd(absl::string_view state);

}  // namespace ferry::server
