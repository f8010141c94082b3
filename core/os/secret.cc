#include "core/os/secret.h"

#include <unistd.h>
#include <algorithm>

#include <cerrno>
#include <system_error>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "core/limits.h"
#include "core/os/text_file.h"
#include "core/text.h"

namespace ferry {
uint64_t RandomId() {
  // Not through std::random_device, which has this source only from GCC 12's libstdc++.
  uint64_t id = 0;
  while (id == 0) {
    if (getentropy(&id, sizeof(id)) != 0) throw std::system_error(errno, std::generic_category());
  }
  return id;
}

std::string RandomSecret() { return absl::StrFormat("%016x%016x", RandomId(), RandomId()); }

bool SecretsEqual(absl::string_view offered, absl::string_view expected) {
  volatile size_t difference = offered.size() ^ expected.size();
  for (size_t i = 0; i < expected.size(); ++i) {
    const char byte = i < offered.size() ? offered[i] : '\0';
    difference = difference | static_cast<uint8_t>(byte ^ expected[i]);
  }
  return difference == 0;
}

absl::Status CheckToken(absl::string_view token) {
  if (token.empty() || token.size() > kMaxNameBytes ||
      !std::all_of(token.begin(), token.end(), absl::ascii_isprint)) {
    return InvalidArgument(
        "a token must be one line of 1 to %d printable ASCII characters; make one with "
        "`openssl rand -hex 16`",
        kMaxNameBytes);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> ReadTokenFile(const std::string& path) {
  absl::StatusOr<std::string> token = ReadAsciiFile(path, int64_t{4} * kMaxNameBytes);
  if (!token.ok()) {
    return absl::Status(token.status().code(),
                        absl::StrCat("token file ", token.status().message()));
  }
  absl::StripAsciiWhitespace(&*token);
  FERRY_RETURN_IF_ERROR(Annotate(CheckToken(*token), "token file " + Quote(path)));
  return token;
}

}  // namespace ferry
