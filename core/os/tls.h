#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace ferry {

// Paths of PEM files. With none, the keys come from the token; see token_keys.h.
struct TlsFiles {
  bool empty() const { return ca.empty() && cert.empty() && key.empty(); }

  std::string ca;  // The authorities that vouch for the other side.
  std::string cert;
  std::string key;
};

// The contents of those files.
struct TlsKeys {
  // Errors call the files PREFIXca, PREFIXcert and PREFIXkey, and never quote their contents.
  static absl::StatusOr<TlsKeys> Read(const TlsFiles& files, const std::string& prefix = "tls_");

  std::string ca;
  std::string cert;
  std::string key;
};

}  // namespace ferry
