// What `ferry` does once its command line has been read. Each prints to standard output.
#pragma once

#include <string>
#include <vector>

#include "client/cpp/client.h"
#include "core/status.h"

namespace ferry::cli {

absl::Status RunStatus(const ConnectOptions& connect, bool json);

absl::Status RunPlanReshape(const ConnectOptions& connect, const std::string& from,
                            const std::string& to, bool json);

}  // namespace ferry::cli
