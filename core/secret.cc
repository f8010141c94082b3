#include "core/secret.h"

#include <algorithm>
#include <fstream>
#include <random>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "core/limits.h"
#include "core/text.h"

namespace ferry {
namespace {

// Keeps the low byte of each ASCII character, and spoils any other.
std::string NarrowUtf16(absl::string_view text, bool little_endian) {
  std::string narrow;
  for (size_t i = 0; i + 1 < text.size(); i += 2) {
    const char low = text[little_endian ? i : i + 1];
    const char high = text[little_endian ? i + 1 : i];
    narrow.push_back(high == 0 ? low : '\xFF');
  }
  return narrow;
}

}  // namespace

uint64_t RandomId() {
  std::random_device source("getentropy");
  return std::uniform_int_distribution<uint64_t>(1)(source);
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
  const std::string context = absl::StrCat("token file ", Quote(path));
  std::ifstream file(path, std::ios::binary);
  std::string bytes(size_t{4} * kMaxNameBytes, '\0');
  if (!file || file.read(bytes.data(), std::ssize(bytes)).bad()) return ErrnoError(context);
  bytes.resize(file.gcount());

  absl::string_view text = bytes;
  std::string token;
  if (absl::ConsumePrefix(&text, "\xFF\xFE")) {
    token = NarrowUtf16(text, /*little_endian=*/true);
  } else if (absl::ConsumePrefix(&text, "\xFE\xFF")) {
    token = NarrowUtf16(text, /*little_endian=*/false);
  } else {
    token = std::string(absl::StripPrefix(text, "\xEF\xBB\xBF"));
  }
  absl::StripAsciiWhitespace(&token);
  FERRY_RETURN_IF_ERROR(Annotate(CheckToken(token), context));
  return token;
}

}  // namespace ferry
