#include "core/os/tls.h"

#include "absl/strings/match.h"
#include "core/limits.h"
#include "core/os/text_file.h"
#include "core/status.h"
#include "core/text.h"

namespace ferry {
namespace {

absl::StatusOr<std::string> ReadPem(const std::string& role, const std::string& path, bool is_key) {
  if (path.empty()) return "";
  absl::StatusOr<std::string> text = ReadAsciiFile(path, 2 * kMiB);
  if (absl::IsInvalidArgument(text.status())) {
    return InvalidArgument("%s: %s, in PEM form, as `openssl %s` writes", role,
                           text.status().message(), is_key ? "pkey" : "x509");
  }
  FERRY_RETURN_IF_ERROR(Annotate(text.status(), role));
  if (!absl::StrContains(*text, is_key ? "PRIVATE KEY-----" : "CERTIFICATE-----")) {
    return InvalidArgument(
        "%s: %s has no %s in PEM form; give one, or convert it with `openssl %s`", role,
        Quote(path), is_key ? "private key" : "certificate", is_key ? "pkey" : "x509");
  }
  // OpenSSL would ask for the pass phrase on the terminal.
  if (is_key && absl::StrContains(*text, "ENCRYPTED")) {
    return InvalidArgument("%s: %s has a pass phrase; remove that with `openssl pkey`", role,
                           Quote(path));
  }
  return text;
}

}  // namespace

absl::StatusOr<TlsKeys> TlsKeys::Read(const TlsFiles& files, const std::string& prefix) {
  if (files.cert.empty() != files.key.empty()) {
    return InvalidArgument("%scert and %skey go together; give both, or neither", prefix, prefix);
  }
  TlsKeys keys;
  FERRY_ASSIGN_OR_RETURN(keys.ca, ReadPem(prefix + "ca", files.ca, /*is_key=*/false));
  FERRY_ASSIGN_OR_RETURN(keys.cert, ReadPem(prefix + "cert", files.cert, /*is_key=*/false));
  FERRY_ASSIGN_OR_RETURN(keys.key, ReadPem(prefix + "key", files.key, /*is_key=*/true));
  return keys;
}

}  // namespace ferry
