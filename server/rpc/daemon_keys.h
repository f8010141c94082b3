#pragma once

#include "core/os/tls.h"

namespace ferry::server {

// Reads and checks the TLS files. With bad ones, gRPC would fail each handshake unexplained.
absl::StatusOr<TlsKeys> LoadDaemonKeys(const TlsFiles& files);

}  // namespace ferry::server
