#pragma once

#include "core/os/tls.h"

namespace ferry::server {

// Reads and checks a daemon's files. gRPC would fail each handshake instead, and not say why.
absl::StatusOr<TlsKeys> LoadDaemonKeys(const TlsFiles& files);

}  // namespace ferry::server
