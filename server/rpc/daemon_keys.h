#pragma once

#include "core/os/tls.h"

namespace ferry::server {

// Reads and checks the TLS files. With bad ones, gRPC would fail each handshake unexplained.
// `prefix` is that of their flags.
absl::StatusOr<TlsKeys> LoadKeys(const TlsFiles& files, const std::string& prefix);

}  // namespace ferry::server
