// TLS with nothing to configure. Whoever has the cluster's token derives the same certificate
// authority from it, and trusts a daemon whose certificate that authority has signed.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/os/tls.h"

namespace ferry {

// Every daemon's certificate has this name, so that callers may use any address.
inline constexpr char kDaemonTlsName[] = "tensorferry";

// The authority's certificate, in PEM form. A process's first call for a token takes a fraction of
// a second, on purpose: anyone who can reach a daemon can test guesses of the token at that rate.
absl::StatusOr<std::string> AuthorityOfToken(const std::string& token);

// A new key for a daemon, with a certificate from that authority. `hosts` are further names and
// addresses for it. The result's `ca` is empty.
absl::StatusOr<TlsKeys> DaemonKeysOfToken(const std::string& token,
                                          const std::vector<std::string>& hosts);

}  // namespace ferry
